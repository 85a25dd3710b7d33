"""Loads the backend, which has to happen before torch is imported, and reads its counters."""

import ctypes

from .loading import load

_library = load("cuda")

kernels = _library.simulated_kernels
waits = _library.simulated_waits  # blocking copies, reads of a value, and results whose size depends on values
live_bytes = _library.simulated_live_bytes
peak_bytes = _library.simulated_peak_bytes
current_device = _library.simulated_current_device
set_device = _library.simulated_set_device
forbid_waits = _library.simulated_forbid_waits
seed = _library.simulated_seed
offset = _library.simulated_offset
set_generator = _library.simulated_set_generator

_listeners = []  # kept alive, since the backend holds only an address


def on_wait(listener):
    """Has a function called at each wait, on the thread that waits. None ends that."""
    _listeners.append(listener and ctypes.CFUNCTYPE(None)(listener))
    _library.simulated_on_wait(_listeners[-1])
