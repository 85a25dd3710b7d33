import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a `statistics.py` of the user's would replace Python's.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from gradtrace_cli.cli.main import main

    main()
