"""The flag that `check` and `why` share."""

from typing import Annotated

from gradtrace_cli.cli.options import option

Steps = Annotated[
    int | None,
    option(
        "--steps",
        "N",
        "Watch exactly N backward calls. Default: 10, or more if three optimizer steps need more.",
        min=1,
    ),
]
