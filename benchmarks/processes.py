"""Times a whole process, under caps on its time and memory."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SAMPLES = Path(__file__).resolve().parent.parent / "sample_models"
GRADTRACE = ("-m", "gradtrace_cli")


class Run(NamedTuple):
    seconds: float
    peak: int  # resident bytes
    printed: str
    cpu_seconds: float


def run_python(*arguments, gigabytes=16, seconds=600, codes=(0,)):
    """It must end with one of the exit `codes`."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (gigabytes << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as printed:
        models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": cache, "HF_HOME": models}
        command = [sys.executable, *map(str, arguments)]
        began = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=printed, stderr=printed, preexec_fn=cap)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - began
        printed.seek(0)
        if os.waitstatus_to_exitcode(status) not in codes:
            sys.exit(f"{' '.join(command)} ended with status {status}:\n{printed.read()[-2000:]}")
        return Run(elapsed, usage.ru_maxrss * 1024, printed.read(), usage.ru_utime + usage.ru_stime)
