"""The one source of events from a training loop. The probes and `watch` both subscribe to it.

`events.py` lists the events, and `hooks.subscribe` starts them.
Nothing here sees single operations or waits for a device.
"""
