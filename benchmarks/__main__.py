"""Runs every benchmark, or those named: `python -m benchmarks [capture scale commands accounting pictures device]`."""

import subprocess
import sys

for name in sys.argv[1:] or ("capture", "scale", "commands", "accounting", "pictures", "device"):
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
