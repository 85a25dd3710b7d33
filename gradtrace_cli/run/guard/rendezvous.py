"""Refuses to wait for other ranks in a diverted file that none of them can see, since that wait would never end."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlparse

import psutil

from gradtrace_cli.run.guard.arguments import Argument
from gradtrace_cli.run.guard.imports import replace_when_imported
from gradtrace_cli.run.guard.refusals import refuse
from gradtrace_cli.run.guard.scratch import marks_of_job
from gradtrace_cli.run.guard.view import View

_METHOD, _COUNT, _STORE = Argument(1, "init_method"), Argument(3, "world_size", -1), Argument(5, "store")


def refuse_hopeless_rendezvous(view: View) -> None:
    """For the first process of a run."""
    if marks_of_job():  # then the other ranks' runs share the scratch folder
        return
    first = os.getpid()

    def join(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path, count = _meeting_of(list(args), kwargs)
        is_hidden = path and count > 1 and _is_diverted(view, path)
        # The processes that the script has started share the scratch folder, and may be the other ranks.
        if is_hidden and os.getpid() == first and not psutil.Process().children():
            raise refuse(
                view.journal,
                "This rank would wait forever for the others, which cannot see its rendezvous file "
                f"{view.name_of_copy(path)} because gradtrace diverts the script's writes. Start every rank from "
                f"one folder, each with RANK and WORLD_SIZE={count} in its environment. Or give each of them "
                "`--write-to` with the file's folder, and delete the file afterwards.",
            )
        return original(*args, **kwargs)

    replace_when_imported({"torch.distributed": {"init_process_group": join}})


def _meeting_of(args: list[Any], kwargs: dict[str, Any]) -> tuple[str, int]:
    """The file in which `init_process_group` is to meet, if any, and the number of ranks."""
    url, count = urlparse(str(_METHOD.value_in(args, kwargs))), _COUNT.value_in(args, kwargs)
    if url.scheme != "file":
        return getattr(_STORE.value_in(args, kwargs), "path", ""), count
    return url.path, int(parse_qs(url.query).get("world_size", [count])[0])


def _is_diverted(view: View, path: str) -> bool:
    """A FileStore gives the path of the copy."""
    try:
        return not view.locate(view.name_of_copy(path)).is_through
    except OSError:  # its folder is missing, which is for torch to say
        return False
