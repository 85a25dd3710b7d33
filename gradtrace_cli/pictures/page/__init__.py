"""The interactive page: one drawing for each module, laid out here, and the data to move between them."""

from gradtrace_cli.pictures.page.colourings import Causes, measure_causes
from gradtrace_cli.pictures.page.document import Page

__all__ = ["Causes", "Page", "measure_causes"]
