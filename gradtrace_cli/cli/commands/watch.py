from pathlib import Path
from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Shared, command, option
from gradtrace_cli.model.errors import Outcome

# The script runs as it is, so nothing that would alter it is offered.
_NOT_OFFERED: tuple[str, ...] = (
    "step",
    "edit",
    "device",
    "train",
    "inputs",
    "weights",
    "reduce",
    "unpickle",
    "max_nodes",
)
_NOT_OFFERED += ("write", "write_to", "allow_programs")


@command(Running, Formats, without=_NOT_OFFERED)
def watch(
    shared: Shared,
    path: Annotated[Path | None, option("-o --output", "FILE", "Keep the history in this .gtrace file.")] = None,
    of: Annotated[list[str] | None, option("--of", "GLOB", "Show only these modules or parameters.")] = None,
    steps: Annotated[int | None, option("--steps", "N", "Stop the script after N optimizer steps.", min=1)] = None,
    until_alert: Annotated[bool, option("--until-alert", None, "Stop the script at the first alert.")] = False,
    tensorboard: Annotated[
        Path | None, option("--tensorboard", "DIR", "Also write the history for TensorBoard.")
    ] = None,
    track: Annotated[
        list[str] | None, option("--track", "NAME", "Also keep this scalar of the script's, such as reward.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        option("--ignore", "KIND[:NAME]", "Silence alerts of this kind, or only those for a module or a loss term."),
    ] = None,
) -> Outcome:
    """Follow a whole run, and say what went wrong first.

    The script runs to its end, as it would alone, and really writes its files. Exits with 1 if there are alerts.
    """
    from gradtrace_cli.cli.watching import follow

    return follow(shared, path, of or (), steps, until_alert, tensorboard, track or (), ignore or ())
