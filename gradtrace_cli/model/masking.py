"""Takes credentials and absolute paths out of a piece of text, such as a line of source or a message."""

from __future__ import annotations

import os
import re
from functools import lru_cache

MASK = "***"

_QUOTED = r"""(?P<quote>["'])(?P<secret>(?:(?!(?P=quote)).)+)(?P=quote)"""
# As a variable, a keyword, a key, or the next argument or default.
_GIVEN = r"""["']?\]?(?:\s*:\s*\w+)?\s*[=:,]\s*(?:default\s*=\s*)?[rbfu]?"""
_SECRET_NAME = (
    r"(?:passw(?:or)?d|\bpwd|passphrase|secret|credentials?|authorization"
    r"|(?:api|access|secret|private|auth|wandb)[_-]?key)"
)
# A language model has a pad_token and an eos_token, which are no secrets.
_NOT_SPECIAL = "".join(
    rf"(?<!{kind}_)" for kind in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special")
)
_TOKEN_NAME = rf"""{_NOT_SPECIAL}token(?={_GIVEN}["'][^<\["'\s]{{6}})"""
_VENDORS = r"(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|pypi-|AKIA|ASIA|AIza|eyJ)"
_SECRETS = [
    re.compile(rf"(?i)(?:{_SECRET_NAME}|{_TOKEN_NAME}){_GIVEN}{_QUOTED}"),
    re.compile(rf"""(?<=["'])(?P<secret>{_VENDORS}(?=[\w.-]*[0-9A-Z]|\w{{30}})[\w.-]{{10,}})"""),
    re.compile(rf"""auth\w*[=(]\(?["'][^"']*["'],\s*{_QUOTED}""", re.IGNORECASE),  # a name and a password
    re.compile(r"(?P<secret>\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b)"),
    re.compile(r"""://(?P<secret>[^/\s"'@]+)@"""),
    re.compile(r"""(?i)(?:[?&]|--)[\w-]*(?:token|key|secret|password|sig|signature)[= ](?P<secret>[^&\s"'`]{6,})"""),
    re.compile(r"""\b(?:Bearer|Basic) (?P<secret>[\w.+/=-]{8,})"""),
]
_LONG_RUN = re.compile(r"(?<![A-Za-z0-9])(?:[A-Za-z0-9+/]{40,}=*|[A-Za-z0-9]{20,})")
_WORD = re.compile(r"[A-Z]?[a-z]{3,}")

_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)"
_STRING = re.compile(r"""(["'])(?P<inside>(?:\\.|(?!\1).)*)\1""")
_WHOLE_PATH = re.compile(rf"(?:file:(?://)?|\w+:///(?=/))?(?P<path>{_ROOT}[\w\\].*[\\/].*)")  # it may have spaces
_BARE_PATH = re.compile(rf"""(?<![^\s=(\[`])(?P<path>{_ROOT}[\w.@+-]+(?:[\\/][\w.@+-]+)+)""")
_FILE_NAME = re.compile(r"[\\/]([^\\/]+\.[A-Za-z]\w{0,11})$")


@lru_cache(maxsize=4096)
def masked_source(line: str) -> str:
    """Outside its strings and its comment, a slash in code is a division."""
    code, mark, comment = _masked_everywhere(line).partition("#")
    return code + mark + _BARE_PATH.sub(_without_folders, comment)


def masked_text(text: str) -> str:
    return _BARE_PATH.sub(_without_folders, _masked_everywhere(text))


def _masked_everywhere(text: str) -> str:
    text = _STRING.sub(lambda found: _with_group(found, "inside", _without_paths(found["inside"])), text)
    for pattern in _SECRETS:
        text = pattern.sub(lambda found: _with_group(found, "secret", MASK), text)
    text = _LONG_RUN.sub(lambda found: MASK if _looks_random(found[0]) else found[0], text)
    home = os.path.expanduser("~")
    return re.sub(rf"(?<![\w)\]]){re.escape(home)}(?=[\\/])", "~", text) if len(home) > 1 else text


def _without_paths(string: str) -> str:
    whole = _WHOLE_PATH.fullmatch(string)
    return _BARE_PATH.sub(_without_folders, string) if whole is None else _without_folders(whole)


def _looks_random(run: str) -> bool:
    """`Wav2Vec2ForSequenceClassification` is mostly words, and a long number is only digits."""
    in_words = sum(map(len, _WORD.findall(run)))
    letters = sum(map(str.isalpha, run))
    return 2 * in_words < len(run) and letters > 1 and (letters < len(run) or not run.isupper())


def _without_folders(found: re.Match[str]) -> str:
    """The last part of a folder's path may be the user's name, so only a file's is kept."""
    file = _FILE_NAME.search(found["path"])
    is_file = file is not None and len(re.findall(r"[\\/]+", found["path"])) > 2
    return _with_group(found, "path", f".../{file[1]}" if file and is_file else "...")


def _with_group(found: re.Match[str], group: str, text: str) -> str:
    start, end = (at - found.start() for at in found.span(group))
    return found[0][:start] + text + found[0][end:]
