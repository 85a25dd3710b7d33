"""The findings above a picture, and the key under it, which explains only what that picture shows."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence

from gradtrace_cli.pictures import markup
from gradtrace_cli.pictures.alarms import headline_of
from gradtrace_cli.pictures.folding.marks import Mark
from gradtrace_cli.pictures.style import colour

Entry = tuple[str, str, str | None, str]  # a sample, its colour, its background, and what it means

_WIDTH = 84
_MOST_FINDINGS = 6

_ENTRIES: dict[str, Entry] = {
    "sizes": ("↑", "line", None, "the gradient, on its way back; wider is larger (log scale); ‖g‖ is a norm"),
    "shares": ("↑ %", "line", None, "share of the gradient of {source} that passes here; wider is more; ‖g‖ is a norm"),
    "path": ("↑", "path", None, "on one of the top paths"),
    "negative": ("△ -%", "negative", None, "a negative share: it pulls against the total"),
    "zero": ("○ - -", "zero", None, "the gradient is zero, or none arrives"),
    "harmless_zero": ("○ - -", "line", None, "zero or no gradient, with no finding about it"),
    "harmless_nonfinite": ("═══", "line", None, "NaN or inf, with no finding about it"),
    "nonfinite": ("═══", "alarm", None, "the gradient holds NaN or inf"),
    "cut": ("cut", "alarm", "alarm_fill", "the value goes on, but no gradient comes back"),
    "harmless_cut": ("cut", "faint", "frame_fill", "no gradient comes back, with no finding about it"),
    "junction": ("Σ", "ink", "junction", "branches are summed here"),
    "branch": ("% of Σ", "ink", None, "a branch's share of the sum that its arrow points to"),
    "cancelling": ("cancel", "ink", None, "how far the sum's norm falls short of its branches' norms added up"),
    "parameter_share": ("% of all", "ink", None, "share of the gradient of all parameters together (by squared norm)"),
    "leaf": ("leaf", "ink", "leaf", "an input, a parameter, or where --from starts"),
    "module": ("module", "ink", "module", "folded, with the gradients of any parameters inside"),
    "repeat": ("N ×", "ink", "module", "repeats, rolled up"),
}


def entries(looks: Collection[str], source: str) -> list[Entry]:
    return [(*entry[:3], entry[3].replace("{source}", source)) for look, entry in _ENTRIES.items() if look in looks]


def legend(looks: Collection[str], source: str, footnotes: Sequence[str]) -> str:
    rows, gap = [], '<TD WIDTH="2"></TD>'
    for sample, ink, fill, meaning in entries(looks, source):
        background = f' BGCOLOR="{colour(fill)}"' if fill else ""
        rows.append(f"<TD{background}>{markup.text(sample, ink, 10, bold=True)}</TD>{gap}{_wrapped(meaning, 'faint')}")
    rows.extend(f"<TD></TD>{gap}{_wrapped(footnote, 'ink')}" for footnote in footnotes)
    return markup.table(rows, 'CELLPADDING="2"')


def findings(marks: Sequence[Mark], drawn: Collection[Mark]) -> list[str]:
    """Rows of a table."""
    cells = []
    for mark in marks[:_MOST_FINDINGS]:
        message = mark.finding.message + ("" if mark in drawn else " (Its place is not in this picture.)")
        cells.append(markup.badge(*headline_of(mark), align="LEFT"))
        cells.append(_wrapped(message, "ink" if mark.is_fault else "faint"))
    if len(marks) > _MOST_FINDINGS:
        cells.append(_wrapped(f"and {len(marks) - _MOST_FINDINGS:,} more, which `gradtrace check` lists", "faint"))
    return cells


def _wrapped(words: str, ink: str) -> str:
    lines = (
        markup.text(line, ink, most=2 * _WIDTH) for line in textwrap.wrap(markup.prose(words), _WIDTH, max_lines=4)
    )
    return f'<TD ALIGN="LEFT" BALIGN="LEFT">{"<BR/>".join(lines)}</TD>'
