"""Loads the backend, which has to happen before torch is imported, and reads its counters."""

import ctypes
import sys

from .build import built_library

if "torch" in sys.modules:
    raise ImportError("The simulated devices must be loaded before torch. Run with `python -m simulated_cuda`.")

_library = ctypes.CDLL(str(built_library()), ctypes.RTLD_GLOBAL)


def _reader(name):
    function = getattr(_library, f"simulated_{name}")
    function.restype = ctypes.c_long
    return function


kernels = _reader("kernels")
waits = _reader("waits")  # blocking copies between the CPU and a device, and reads of a value
live_bytes = _reader("live_bytes")
peak_bytes = _reader("peak_bytes")
current_device = _reader("current_device")
set_device = _library.simulated_set_device
forbid_waits = _library.simulated_forbid_waits
