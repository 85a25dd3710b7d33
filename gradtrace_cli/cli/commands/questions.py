"""Makes a command of each question: its fields are the flags, and its docstring is the help."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

from gradtrace_cli.cli.options import Formats, Running, Shared, command, option
from gradtrace_cli.queries.question import Question
from gradtrace_cli.report.base import Report


def question_command(kind: type[Question[Any]], report: Callable[[Any], Report[Any]]) -> Callable[..., None]:
    def ask(shared: Shared, **flags: Any) -> int:
        from gradtrace_cli.cli.request import Request

        question, request = kind(**flags), Request(shared, flags.get("save"))
        return request.ask(
            lambda inquiry: request.show(report(question.answer(inquiry))),
            question.sources,
            question.needs_graph,
            question.one_pass,
            detailed=question.detailed,
        )

    hints = get_type_hints(kind, include_extras=True)
    parameters = [inspect.Parameter("shared", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for field in inspect.signature(kind).parameters.values():
        value_type, flag = get_args(hints[field.name])
        annotation = Annotated[value_type, option(flag.name, flag.metavar, flag.help, min=flag.least)]  # type: ignore[valid-type]
        parameters.append(field.replace(annotation=annotation))
    ask.__signature__, ask.__doc__ = inspect.Signature(parameters), kind.__doc__  # type: ignore[attr-defined]
    return command(Running, Formats)(ask)
