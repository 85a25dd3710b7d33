from dataclasses import replace
from pathlib import Path
from typing import Annotated

from gradtrace_cli.cli.options import Force, Formats, Running, Shared, command, option
from gradtrace_cli.model.errors import GradtraceError, Outcome


@command(Running, Formats)
def record(
    shared: Shared,
    path: Annotated[
        Path, option("-o --output", "FILE", "The .gtrace file. Under torchrun, each rank writes NAME.rankN.gtrace.")
    ],
    sources: Annotated[
        list[str] | None,
        option("--from", "NAME", "Also record the gradient of this input, which does not require grad."),
    ] = None,
    force: Force = False,
) -> Outcome:
    """Save one backward call, to ask about later without torch."""
    from gradtrace_cli.cli.request import OutputFile, Request
    from gradtrace_cli.findings.ignoring import apply_ignores
    from gradtrace_cli.model.files import on_real_disk
    from gradtrace_cli.model.formats.trace_file import save_trace
    from gradtrace_cli.model.replacing import FileKind
    from gradtrace_cli.queries.inquiry import Inquiry
    from gradtrace_cli.report.recorded import Recorded, RecordedReport
    from gradtrace_cli.targets.own_commands import keep_command

    def answer(inquiry: Inquiry) -> int:
        trace = inquiry.trace
        for name in sources or ():
            inquiry.source(name)
        inquiry.measure(all_cosines=True)
        ranks = range(int(trace.about.get("ranks", 0))) if inquiry.live else ()
        files = [path.with_name(f"{path.stem}.rank{rank}{path.suffix}") for rank in ranks] or [path]
        own = files[int(trace.about["rank"]) if ranks else 0]
        if inquiry.live and (key := on_real_disk(keep_command, trace.about["command"])):
            trace.about["run_key"] = key
        request.make_way_for(OutputFile(own, replaces))
        save_trace(replace(trace, remarks=inquiry.remarks), own)
        judged = apply_ignores(trace.findings, ignores, trace.names)
        return request.show(RecordedReport(Recorded(trace, inquiry.remarks, files, judged)))

    if path.suffix != ".gtrace":
        raise GradtraceError(f"-o {path} must end in .gtrace.")
    replaces = None if force else FileKind.TRACE
    request = Request(shared, OutputFile(path, replaces))
    ignores = request.project_ignores()
    return request.ask(answer, sources or (), judged=True)
