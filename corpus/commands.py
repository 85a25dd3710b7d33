"""Runs gradtrace in this process, which saves importing the libraries again."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from in_process import run


def ask(command, program, *options, codes=(0,)):
    """The command's JSON. Any other exit code than those given fails, and so does a warning."""
    words = [command, str(program.path), *options, "--json", "--", *program.arguments]
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = run(words)
    told = f"gradtrace {' '.join(words)}\n{err.getvalue()[-3000:]}"
    assert code in codes, f"Exit code {code}: {told}{out.getvalue()[:1000]}"
    answer = json.loads(out.getvalue())
    warnings = [remark for remark in answer["remarks"] if remark.startswith("Warning")]
    assert not warnings, f"{warnings[0]}\n{told}"
    return answer
