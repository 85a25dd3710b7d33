"""The layout process, run as a script: DOT texts in, drawings out, both marshalled.

Graphviz ignores Ctrl-C and can take all of a machine's memory, so it never runs in the user's process.
"""

import marshal
import sys
from contextlib import suppress


def _limit(seconds: int, megabytes: int) -> None:
    """The limit on processor time ends this process even if its parent was killed."""
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: megabytes << 20}
        for kind, value in limits.items():
            with suppress(ValueError, OSError):  # a lower limit is in force, or the system has no such limit
                resource.setrlimit(kind, (value, value))


def _lay_out(source: str, suffix: str) -> bytes:
    import pygraphviz  # only now is its folder on the path

    return bytes(pygraphviz.AGraph(string=source).draw(format=suffix, prog="dot"))


def main() -> None:
    sources, suffix, seconds, megabytes, folders = marshal.load(sys.stdin.buffer)
    sys.path.extend(folders)
    _limit(seconds, megabytes)
    marshal.dump([_lay_out(source, suffix) for source in sources], sys.stdout.buffer)


if __name__ == "__main__":
    main()
