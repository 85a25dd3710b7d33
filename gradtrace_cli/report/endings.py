"""Applies the shortening of module paths to the styled cells of a table."""

from __future__ import annotations

from functools import partial

from rich.text import Text

from gradtrace_cli.model.trace import Names
from gradtrace_cli.names.shortening import TableEndings
from gradtrace_cli.report.table import Shortener


def path_shorteners(names: Names) -> list[Shortener]:
    """With the first, model.layers.3.self_attn.q_proj.weight loses `model`; with the second, `layers` too."""
    endings = TableEndings(names)
    return [partial(_shortened, endings, keeps_list) for keeps_list in (True, False)]


def _shortened(endings: TableEndings, keeps_list: bool, text: Text) -> Text:
    for start, end in reversed(endings.needless_spans(text.plain, keeps_list)):
        text = text[:start] + text[end:]
    return text
