"""`python -m simulated_cuda PROGRAM [ARGUMENTS]` runs a script or a module with the simulated devices."""

import runpy
import sys

from . import backend  # noqa: F401  (it has to be loaded before stand_ins imports torch)
from .stand_ins import install

install()
del sys.argv[0]
if sys.argv[0].endswith(".py"):
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
