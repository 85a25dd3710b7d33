"""gradtrace beside other tools: time and peak memory, as ratios to a plain forward and backward pass."""

import argparse

from benchmarks.capture import TITLES
from benchmarks.turns import print_head, print_row, take_turns

TOOLS = ("gradtrace", "detect_anomaly", "torchviz", "torchlens")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES)
    options = parser.parse_args()
    print_head("Time, peak memory", "Plain", *TOOLS)
    for workload in options.only:
        found = take_turns("benchmarks.capture", workload, ["plain", *TOOLS], options.rounds)
        base = found.pop("plain")
        cells = [own.failure or f"{own.time_cell(base)}, {own.memory_cell(base)}" for own in found.values()]
        print_row(TITLES[workload], base.absolute_cell(), *cells)


if __name__ == "__main__":
    main()
