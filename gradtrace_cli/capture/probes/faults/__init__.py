"""Probes that gather the rules' evidence from one forward and backward pass."""
