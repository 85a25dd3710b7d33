"""Gets the numbers, folds the graph, and gives the result in any format."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gradtrace_cli.findings.kinds import Ignore
from gradtrace_cli.model.files import on_real_disk, written_whole
from gradtrace_cli.model.masking import masked_text
from gradtrace_cli.pictures.dot import MOST_LABELLED_LINKS, Drawing
from gradtrace_cli.pictures.folding.fold import Folding
from gradtrace_cli.pictures.layout import LayoutError, lay_out
from gradtrace_cli.pictures.measuring import Measured, measure
from gradtrace_cli.pictures.names import Namer
from gradtrace_cli.pictures.options import PictureOptions, format_of
from gradtrace_cli.pictures.page import Causes, Page, measure_causes
from gradtrace_cli.queries.common.absence import blamed_line
from gradtrace_cli.queries.common.describe import names_of_roots
from gradtrace_cli.queries.inquiry import Inquiry
from gradtrace_cli.report.text import grad_text, percent, plural

_PNG_DOTS_PER_INCH = 144


def draw(inquiry: Inquiry, options: PictureOptions, for_page: bool = False, ignores: Sequence[Ignore] = ()) -> Picture:
    """All that needs the live graph is done here. Nothing is laid out until a format is asked for."""
    measured = measure(inquiry, options, ignores)
    causes = measure_causes(inquiry) if for_page else Causes()
    measured.run_remarks = list(map(masked_text, measured.run_remarks))
    measured.remarks = list(map(masked_text, measured.remarks))
    return Picture(measured, options, causes)


class Picture:
    """The picture of one trace, which can be saved in any format."""

    def __init__(self, measured: Measured, options: PictureOptions, causes: Causes) -> None:
        self._causes = causes
        self._measured, self._options, self._trace = measured, options, measured.selection.trace
        self._folding = Folding(measured.selection, options)
        self._namer = Namer(self._trace)
        self._drawing = Drawing(self._folding.overview, self._namer, measured.highlighted)
        self.remarks = self._remarks_on(self._drawing)

    def dot(self) -> str:
        measured, options = self._measured, self._options
        top = [
            f"path {rank}: {percent(row.share)} of {options.source} · {grad_text(row.grad)}  {row.label}"
            for rank, (row, _) in enumerate(measured.paths[: len(measured.highlighted)], 1)
        ]
        fit = not (options.full or options.depth or options.focus)
        footnotes = [*top, *measured.run_remarks[:4], *measured.remarks]
        heading = [*self._heading(), *self._alterations()]
        return self._drawing.dot(heading, options.source or "", footnotes, fit)

    def svg(self) -> str:
        return self._svg

    def html(self) -> str:
        page = Page(self._measured, self._folding, self._namer, self._drawing, self._options)
        self.remarks = [*self._remarks_on(page.overview), *page.remarks]
        return page.html(self._heading(), self._alterations(), self.remarks, self._causes)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The suffix chooses the format. If the layout fails, the DOT text is left beside where the file would be."""
        path = Path(path)
        try:
            content = self._content(format_of(path))
        except LayoutError as error:
            names = (path.with_suffix(f".{count}.dot" if count > 1 else ".dot") for count in itertools.count(1))
            spare = self.save(next(name for name in names if not on_real_disk(os.path.lexists, name)))
            raise LayoutError(f"{error} The graph is in {spare}, as DOT.") from None
        with written_whole(path) as partial:
            partial.write_bytes(content)
        return path

    def _repr_svg_(self) -> str:
        return self._svg

    def __repr__(self) -> str:
        return f"<Picture: {self._heading()[0]}, {len(self._drawing.boxes):,} boxes>"

    @cached_property
    def _svg(self) -> str:
        return lay_out([self.dot()], "svg", self._options)[0].decode()

    def _content(self, suffix: str) -> bytes:
        texts = {"dot": self.dot, "svg": self.svg, "html": self.html}
        if suffix in texts:
            return texts[suffix]().encode()
        source = self.dot()
        if suffix == "png":
            source = source.replace("{", f"{{ dpi={_PNG_DOTS_PER_INCH}", 1)
        return lay_out([source], suffix, self._options)[0]

    def _heading(self) -> list[str]:
        trace, selection = self._trace, self._measured.selection
        roots = names_of_roots(trace)
        title = f"Gradient of {roots}" + ("" if selection.source is None else f", back to {self._options.source}")
        target = trace.about.get("target")
        facts = [os.path.basename(target)] if target else []
        if (step := trace.about.get("step", "1")) != "1":
            title += f", at backward call {step}"
        if "rank" in trace.about:
            facts.append(f"rank {trace.about['rank']}")
        facts.append(plural(len(selection.nodes), "operation"))
        if self._measured.path_count is not None:
            facts.append(plural(self._measured.path_count, "path", 9))
        if "checked" in trace.about and not any(mark.is_fault for mark in selection.marks):
            was_stopped = trace.about.get("training") == "stopped"
            facts.append("no findings " + ("so far; `check` watches more steps" if was_stopped else "at this call"))
        if self._measured.silenced:
            facts.append(f"{self._measured.silenced:,} silenced")
        if self._options.hide:
            facts.append(f"hidden: {', '.join(self._options.hide)}")
        return [title, " · ".join(facts)]

    def _alterations(self) -> list[str]:
        """What makes the numbers differ from the script's own. Whoever is sent the picture must see that first."""
        edits = [f'--edit "{edit}"' for edit in dict.fromkeys(edit.edit for edit in self._trace.edits)]
        return [f"Edited: these are not the script's own gradients, but those with {' '.join(edits)}."] if edits else []

    def _remarks_on(self, drawing: Drawing) -> list[str]:
        scene = drawing.scene
        remarks = [*self._measured.run_remarks, *self._measured.remarks]
        if silenced := self._measured.silenced:
            remarks.append(f"The picture leaves out {plural(silenced, 'silenced finding')}.")
        folded = [size for box in scene.boxes if box.group and (size := len(box.group.nodes) + len(box.views)) > 1]
        if folded:
            remarks.append(
                f"{sum(folded):,} of {len(scene.selection.nodes):,} operations are "
                f"folded into {plural(len(folded), 'box')}. --focus, --depth and --full open them."
            )
        if any(link.inexact for link in drawing.links):
            remarks.append('A line marked "N edges" shows the largest of their gradients, because norms do not add.')
        if len(scene.links) > MOST_LABELLED_LINKS:
            remarks.append("There are too many lines to label. Their numbers are in the tooltips of .svg and .html.")
        shared = [len({blamed_line(cut) for cut in box.cuts}) for box in scene.boxes if box.kind == "cut"]
        if max(shared, default=0) > 1:
            remarks.append(f"{max(shared):,} cuts share one box. --full draws each.")
        if self._options.hide:
            hidden = plural(self._folding.hidden_boxes, "box")
            remarks.append(f"--hide took out {hidden}; what lies inside a folded box stays there.")
        if kept := self._folding.kept_boxes:
            remarks.append(f"--hide left {plural(kept, 'box')} in sight, for a finding, a cut or an end.")
        return remarks
