from enum import Enum
from typing import Annotated

from gradtrace_cli.cli.options import Formats, Running, Save, Shared, command, option


class By(str, Enum):
    path = "path"
    edge = "edge"
    length = "length"


@command(Running, Formats)
def paths(
    shared: Shared,
    source: Annotated[str, option("--from", "NAME", "The tensor whose gradient is split.")],
    by: Annotated[By, option("--by", None, "A row for each path, direct use, or number of modules crossed.")] = By.path,
    top: Annotated[
        int, option("--top", "K", "Rows for this many of the largest paths; 0 for only the sums.", min=0)
    ] = 10,
    via: Annotated[list[str] | None, option("--via", "NAME", "Only paths through this tensor, module or line.")] = None,
    avoid: Annotated[list[str] | None, option("--avoid", "NAME", "Only paths that go around it.")] = None,
    count: Annotated[list[str] | None, option("--count", "GLOB", "The modules that --by length counts.")] = None,
    save: Save = None,
) -> int:
    """Split a tensor's gradient by the paths that carry it.

    Exits with 1 if there is no such path.
    """
    from gradtrace_cli.cli.request import Request
    from gradtrace_cli.queries.paths import find_paths
    from gradtrace_cli.queries.subject import Subject
    from gradtrace_cli.report.paths import PathsReport

    def answer(subject: Subject) -> int:
        found = find_paths(subject, source, by.value, top, via or (), avoid or (), count or (), save)
        return request.show(PathsReport.of(found))

    request = Request(shared, save)
    return request.ask(answer, [source], needs_graph=False)
