from typing import Annotated

import typer

from gradtrace_cli.cli.options import Formats, Running, Shared, command, option
from gradtrace_cli.model.errors import Outcome

# The sides run as they are, so nothing that would alter a script is offered.
_NOT_OFFERED = ("target", "to", "step", "edit", "device", "train", "max_nodes")
_AGAINST = (
    "A is the same script made plainer: eager, float32, float64, no-checkpoint, math (no fused attention, TF32 or "
    "fused optimizer), cpu, or itself. It can be repeated."
)


@command(Running, Formats, without=_NOT_OFFERED)
def diff(
    shared: Shared,
    first: Annotated[
        str | None, typer.Argument(metavar="A", help="The reference: a script, a model or a .gtrace file.")
    ] = None,
    second: Annotated[
        str | None,
        typer.Argument(metavar="[B] [-- ARGUMENTS FOR BOTH]", help="What to compare with it. Default: A again."),
    ] = None,
    a_args: Annotated[str | None, option("--a-args", "WORDS", "The script's arguments on side A alone.")] = None,
    b_args: Annotated[str | None, option("--b-args", "WORDS", "The script's arguments on side B alone.")] = None,
    a_ranks: Annotated[int | None, option("--a-ranks", "N", "Launch A on N local ranks.", min=1)] = None,
    b_ranks: Annotated[int | None, option("--b-ranks", "N", "Launch B on N local ranks.", min=1)] = None,
    rev: Annotated[str | None, option("--rev", "REV", "A is the same script in this git revision.")] = None,
    against: Annotated[list[str] | None, option("--against", "HOW", _AGAINST)] = None,
    steps: Annotated[int | None, option("--steps", "N", "Optimizer steps to compare. Default: 3.", min=1)] = None,
    maps: Annotated[
        list[str] | None,
        option("--map", "A=B", "Pair two modules that gradtrace cannot pair itself. It can be repeated."),
    ] = None,
    rtol: Annotated[
        float | None,
        option(
            "--rtol",
            "R",
            "The relative change to ignore. Default: as much as rounding explains, which is measured.",
            min=0,
        ),
    ] = None,
    order: Annotated[str | None, typer.Option("--order-of-run", hidden=True)] = None,
) -> Outcome:
    """Compare two runs, and name the first line at which they differ.

    They are two scripts, two sets of arguments, two git revisions, a script and a plainer version of itself, or two
    saved files. Exits with 1 if they differ, or if that cannot be decided.
    """
    from gradtrace_cli.cli.diffing import Wishes, carry_out, diff_targets

    if order is not None and shared.process.child is not None:
        return carry_out(shared, order)
    wishes = Wishes(a_args, b_args, a_ranks, b_ranks, rev, against, steps, maps)
    return diff_targets(shared, first, second, wishes, rtol)
