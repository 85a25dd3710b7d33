from typing import Annotated

from gradtrace_cli.cli.options import Formats, Ignore, Running, Shared, Steps, command, option


@command(Running, Formats, without=("step",))
def check(
    shared: Shared,
    steps: Steps = None,
    until_nonfinite: Annotated[bool, option("--until-nonfinite", None, "Go on until the first NaN or inf.")] = False,
    ignore: Ignore = None,
) -> int:
    """Watch a training script and name the lines that break it.

    The script really runs until then, so whatever it writes is written. Exits with 1 if there are findings.
    """
    from gradtrace_cli.cli.watching import watch

    return watch(shared, None, steps, ignore or (), until_nonfinite)
