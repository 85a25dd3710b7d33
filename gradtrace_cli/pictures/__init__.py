"""The graph as DOT, as an image, or as an interactive page."""

from gradtrace_cli.pictures.options import PictureOptions
from gradtrace_cli.pictures.picture import Picture, draw

__all__ = ["Picture", "PictureOptions", "draw"]
