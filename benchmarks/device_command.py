"""Runs a command of gradtrace's in this process, for benchmarks.device.

A command's own process ends without calling what its script has registered with atexit, as device_cost.py has.
"""

import sys

from tests.in_process import run

if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
