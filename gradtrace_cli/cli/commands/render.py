from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gradtrace_cli.cli.options import Running, Shared, command, option
from gradtrace_cli.model.errors import Outcome

if TYPE_CHECKING:
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.pictures import PictureOptions


@command(Running)
def render(
    shared: Shared,
    path: Annotated[
        Path | None, option("-o --output", "FILE", ".svg, .png, .pdf, .dot or .html. Default: DOT on standard output.")
    ] = None,
    source: Annotated[
        str | None, option("--from", "NAME", "Only what lies after this tensor, with shares and its top paths.")
    ] = None,
    depth: Annotated[
        int | None, option("--depth", "N", "Open modules down to those with N parts in their path.", min=1)
    ] = None,
    focus: Annotated[
        list[str] | None, option("--focus", "GLOB", "Show the inside of these modules, and the others as one box each.")
    ] = None,
    hide: Annotated[
        list[str] | None, option("--hide", "GLOB", "Leave out these modules, tensors or operations.")
    ] = None,
    full: Annotated[
        bool, option("--full", None, "Draw every operation. With --depth, draw every repeated layer.")
    ] = False,
    seconds: Annotated[float, option("--layout-seconds", "S", "Give up on the layout after this long.")] = 60.0,
    megabytes: Annotated[int, option("--layout-memory", "MB", "Give the layout this much memory.", min=1)] = 2048,
) -> Outcome:
    """Draw where the gradient goes, as a picture or an interactive page."""
    from gradtrace_cli.cli.request import OutputFile, Request
    from gradtrace_cli.model.formats.header import is_history
    from gradtrace_cli.pictures import PictureOptions, draw
    from gradtrace_cli.pictures.options import format_of
    from gradtrace_cli.queries.inquiry import Inquiry

    def answer(inquiry: Inquiry) -> int:
        picture, process = draw(inquiry, options, for_page, ignores), request.process
        if process.rank:
            return 0
        try:
            if path is not None:
                request.output.progress("Laying out", 0, 0)
                picture.save(path)
        finally:
            request.output.progress.close()
            for remark in picture.remarks:
                process.note(remark)
        if path is None:
            process.out.write(picture.dot())
        else:
            process.say(f"Wrote {path}")
        return 0

    for_page = path is not None and format_of(path) == "html"  # a wrong suffix should not wait for the script
    options = PictureOptions(source, depth, focus or (), hide or (), full, seconds, megabytes)
    request = Request(shared, OutputFile(path) if path else None)
    if request.is_saved and is_history(Path(request.target.where)):
        return _render_history(request, path, options)
    ignores = request.project_ignores()
    return request.ask(answer, [source] if source else (), judged=True, detailed=for_page)


def _render_history(request: "Request", path: Path | None, options: "PictureOptions") -> int:
    from gradtrace_cli.findings.alerts.ignoring import with_ignores
    from gradtrace_cli.model.errors import GradtraceError
    from gradtrace_cli.model.formats.history_file import load_history
    from gradtrace_cli.model.history import ALERT_KINDS
    from gradtrace_cli.pictures.history.picture import HistoryPicture

    where = request.target.where
    if path is None:
        raise GradtraceError(f"{where} is the history of a run, which has no DOT form. Add -o run.svg, .png or .html.")
    if options.source or request.options.flags:
        flag = "--from" if options.source else request.options.flags[0]
        raise GradtraceError(f"{flag} needs a graph, and {where} is the history of a run.")
    history = load_history(Path(where))
    ignores = request.project_ignores(ALERT_KINDS)
    history.summary.alerts = with_ignores(history.summary.alerts, ignores, history.parameters)
    picture = HistoryPicture(history, options.focus, options.hide, options.depth, options.full)
    picture.save(path)
    for remark in picture.remarks:
        request.process.note(remark)
    request.process.say(f"Wrote {path}")
    return 0
