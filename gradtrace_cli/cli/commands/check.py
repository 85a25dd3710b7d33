from typing import Annotated

from gradtrace_cli.cli.options import Format, Formats, Ignore, Running, Shared, Steps, Style, command, option
from gradtrace_cli.model.errors import Outcome


@command(Running, Formats, without=("step",))
def check(
    shared: Shared,
    steps: Steps = None,
    until_nonfinite: Annotated[
        bool, option("--until-nonfinite", None, "Check every step in full, up to the first NaN or inf.")
    ] = False,
    ignore: Ignore = None,
    style: Format = Style.full,
    rerun: Annotated[str | None, option("--rerun", "JSON", "What a first run came to.", hidden=True)] = None,
) -> Outcome:
    """Run a training script, and name the lines that keep it from learning.

    The script trains for up to 500 steps or 30 seconds, and your files stay as they are. Exits with 1 if there are
    findings. To silence one, put `# gradtrace: ignore[KIND]` on its line.
    """
    from gradtrace_cli.cli.checking import Check

    return Check(shared, None, ignore or (), style, rerun).run(steps, until_nonfinite)
