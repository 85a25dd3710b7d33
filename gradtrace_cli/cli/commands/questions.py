"""Makes a command of each question: its fields are the flags, and its docstring is the help."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

from gradtrace_cli.cli.options import Force, Formats, Running, Shared, command, option
from gradtrace_cli.model.errors import Outcome
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.queries.question import Question
from gradtrace_cli.report.base import Report


def question_command(kind: type[Question[Any]], report: Callable[[Any], Report[Any]]) -> Callable[..., None]:
    def ask(shared: Shared, force: bool = False, **flags: Any) -> Outcome:
        from gradtrace_cli.cli.request import OutputFile, Request
        from gradtrace_cli.model.replacing import FileKind

        def answer(inquiry: Inquiry) -> int:
            if saved is not None and inquiry.live:
                request.make_way_for(saved)
            return request.show(report(question.answer(inquiry)))

        saved = flags.get("save") and OutputFile(flags["save"], None if force else FileKind.GRADIENTS)
        question, request = kind(**flags), Request(shared, saved)
        return request.ask(
            answer, question.sources, question.needs_graph, question.one_pass, detailed=question.detailed
        )

    hints = get_type_hints(kind, include_extras=True)
    parameters = [inspect.Parameter("shared", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for field in inspect.signature(kind).parameters.values():
        value_type, flag = get_args(hints[field.name])
        annotation = Annotated[value_type, option(flag.name, flag.metavar, flag.help, min=flag.least)]  # type: ignore[valid-type]
        parameters.append(field.replace(annotation=annotation))
    if "save" in hints:
        parameters.append(inspect.Parameter("force", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Force))
    ask.__signature__, ask.__doc__ = inspect.Signature(parameters), kind.__doc__  # type: ignore[attr-defined]
    return command(Running, Formats)(ask)
