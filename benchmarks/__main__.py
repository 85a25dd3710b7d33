"""`python -m benchmarks` runs every benchmark, and `python -m benchmarks capture scale` those named.

A benchmark is a module of this package that defines `main`. Each has a process of its own, and prints Markdown.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path


def benchmark_names():
    """Found without importing them, since some modules here start work when they are imported."""
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [file.stem for file in files if re.search(r"^def main\(", file.read_text("utf-8"), re.MULTILINE)]


def main():
    known = benchmark_names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]}. Choose from {', '.join(known)}.")
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
