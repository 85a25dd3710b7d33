"""The options that commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

import typer

from gradtrace_cli.cli.process import Process
from gradtrace_cli.model.errors import Outcome


class Reduce(str, Enum):
    """The values of --reduce."""

    sum = "sum"
    mean = "mean"
    square = "square"
    random = "random"


class Style(str, Enum):
    """The values of --format."""

    full = "full"
    concise = "concise"
    github = "github"


def option(flag: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(*flag.split(), metavar=metavar, help=text, case_sensitive=False, **settings)


Ignore = Annotated[
    list[str] | None,
    option("--ignore", "KIND[:NAME]", "Silence findings of this kind, or only those for a tensor, module or pattern."),
]
Format = Annotated[
    Style,
    option(
        "--format",
        None,
        "concise prints one line for each finding, for editors. github prints annotations for a pull request.",
    ),
]
Force = Annotated[bool, option("--force", None, "Let the output replace a file of another kind.")]
Steps = Annotated[
    int | None,
    option(
        "--steps",
        "N",
        "Check exactly N backward calls in full, and then stop. By default the first 10 are, "
        "or enough for three optimizer steps.",
        min=1,
    ),
]


@dataclass
class Formats:
    """The options that choose how a result is printed."""

    json: Annotated[bool, option("--json", None, "Print one JSON object.")] = False
    csv: Annotated[bool, option("--csv", None, "Print CSV.")] = False
    everything: Annotated[bool, option("--all", None, "Leave no row out of the table.")] = False


@dataclass
class Running:
    """The options that say what to run, and how."""

    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[TARGET] [-- SCRIPT ARGUMENTS]",
            help="What to run: train.py, train.ipynb, model.py:Net, model.pt, model.pt2 or run.gtrace. Default: "
            "the one last used in this folder.",
            show_default=False,
        ),
    ] = None
    to: Annotated[
        list[str] | None,
        option(
            "--to", "NAME", "The loss, or another tensor to differentiate. Default: the one that backward is called on."
        ),
    ] = None
    module: Annotated[str | None, option("-m --module", "MODULE", "Run a module, as python -m does.")] = None
    step: Annotated[int, option("--step", "N", "Stop at the Nth backward call.", min=1)] = 1
    edit: Annotated[
        list[str] | None,
        option(
            "--edit",
            "EDIT",
            '"A via B: ACTION" changes the gradient that reaches A from B. The actions are zero, scale K, '
            "reverse, clip K, clipnorm K and nan_to_num.",
        ),
    ] = None
    device: Annotated[
        str | None, option("--device", "DEVICE", "Run on this device: cpu, cuda, cuda:N, mps, xpu or auto.")
    ] = None
    seed: Annotated[
        str | None,
        option(
            "--seed",
            "N",
            "Seed Python, NumPy and torch first. N,N gives each rank its own. Default: 0, or a new seed in watch.",
        ),
    ] = None
    train: Annotated[bool | None, option("--train/--eval", None, "Put the model in this mode.", show_default=False)] = (
        None
    )
    inputs: Annotated[
        list[str] | None,
        option(
            "--input",
            "SPEC",
            "The input for a model that has no script: x=2x3x32x32, ids=1x128:int64:50257 or x=batch.npy.",
        ),
    ] = None
    weights: Annotated[str | None, option("--weights", "FILE", "A state dict for a model that has no script.")] = None
    reduce: Annotated[
        Reduce | None, option("--reduce", None, "How to turn an output that is not a scalar into a loss.")
    ] = None
    unpickle: Annotated[bool, option("--unpickle", None, "Allow a pickled module, which can run any code.")] = False
    max_nodes: Annotated[int | None, option("--max-nodes", "N", "Refuse larger graphs. Default: 2000000.", min=1)] = (
        None
    )
    write_to: Annotated[
        list[str] | None,
        option(
            "--write-to", "DIR", "Let the script really write in this folder. Its other writes go to a scratch folder."
        ),
    ] = None
    write: Annotated[bool, option("--write", None, "Let the script really write anywhere, as under python.")] = False
    allow_programs: Annotated[
        bool,
        option(
            "--allow-programs",
            None,
            "Let the script start other programs, on a system that cannot stop them from writing.",
        ),
    ] = False


@dataclass
class Shared:
    """What every command is given, beside its own options."""

    process: Process
    running: Running
    formats: Formats
    program: Any  # typer's group of all the commands


def command(*groups: type, without: tuple[str, ...] = ()) -> Callable[[Callable[..., Outcome]], Callable[..., None]]:
    """Gives a command the options of some groups, gathered into its first parameter."""

    def decorate(function: Callable[..., Outcome]) -> Callable[..., None]:
        def parameters(source: Any) -> list[inspect.Parameter]:
            found = inspect.signature(source, eval_str=True).parameters.values()
            return [p.replace(kind=p.KEYWORD_ONLY) for p in found if p.name not in without]

        members = {group: parameters(group) for group in groups}

        @functools.wraps(function)
        def run(context: typer.Context, **values: Any) -> None:
            def take(group: type) -> Any:
                return group(**{parameter.name: values.pop(parameter.name) for parameter in members.get(group, ())})

            process: Process = context.obj
            shared = Shared(process, take(Running), take(Formats), context.find_root().command)
            try:
                process.outcome = function(shared, **values)
            except (Exception, KeyboardInterrupt) as error:
                process.outcome = error

        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        every = [context, *parameters(function)[1:], *(p for found in members.values() for p in found)]
        run.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in every}
        return run

    return decorate
