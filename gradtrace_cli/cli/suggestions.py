"""Makes each command that gradtrace suggests run as printed, and about the same run as the answer that it is in.

The code that gives advice knows no target, and writes `gradtrace flow --from x`. The target and options go in here.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from gradtrace_cli.findings.timeline import USUAL_CALLS
from gradtrace_cli.names.spelling import parse_name

# In backticks or on a line of its own, and with no target of its own.
_SUGGESTION = re.compile(
    r"(?<=`)gradtrace [a-z]+(?: --[^`\n]*)?(?=`)|(?<=^  )gradtrace [a-z]+(?: --.*)?$", re.MULTILINE
)
_SWITCHES = ("--train", "--eval", "--unpickle", "--write", "--allow-programs")
_OPPOSITES = {"--train": "--eval", "--eval": "--train"}
_ABOUT_DIVERTING = ("--write", "--write-to", "--allow-programs")  # which watch does not do
_TAKE_NO_RUN = ("record", "diff")  # advice names these, and leaves the files to the user
_WATCH_MANY_CALLS = ("check", "why", "watch")
_NEED_THE_GRAPH = ("paths", "flow", "split", "memory", "shell")


def on_the_run(words: Sequence[str], run: str) -> list[str]:
    """A command and its flags, with the target, options and script arguments of `run`. Its own flags win."""
    command, *own = words
    given = {word.partition("=")[0] for word in own}
    rest, target, options = shlex.split(run), [], []
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if word == "-m" or not word.startswith("--"):
            target.append(word)
            continue
        value = [] if word in _SWITCHES else [rest.pop(0)]
        if word in _ABOUT_DIVERTING and command == "watch":
            continue
        if word == "--step" and command in _WATCH_MANY_CALLS:
            if command == "watch" or int(value[0]) <= USUAL_CALLS or "--until-nonfinite" in given:
                continue
            word = "--steps"
        if word not in given and _OPPOSITES.get(word) not in given:
            options += [word, *value]
    return [command, *target, *own, *options, *rest]


@dataclass
class Suggestions:
    """Completes the commands that messages suggest, with the target and options of this run."""

    run: str = ""  # the target with its options, as a shell would take them
    saved: str = ""  # the trace that is being read, if `run` is what it recorded
    program: str = "gradtrace "

    def command(self, words: Sequence[str], live: bool = False) -> str:
        is_from_file = self.saved and not live and words[0] not in _NEED_THE_GRAPH
        return self.program + shlex.join(on_the_run(words, shlex.quote(self.saved) if is_from_file else self.run))

    def drop_options_blamed_in(self, message: str) -> None:
        """A command that repeats the --to or --edit with the unknown name would only fail in the same way."""
        rest, kept = shlex.split(self.run), []
        while rest and rest[0] != "--":
            word = rest.pop(0)
            is_blamed = word == "--edit" or (word == "--to" and f"'{parse_name(rest[0]).stem}'" in message)
            if is_blamed:
                del rest[0]
            else:
                kept.append(word)
        self.run = shlex.join([*kept, *rest])

    def completed(self, text: Text) -> Text:
        for match in reversed(list(_SUGGESTION.finditer(text.plain))):
            try:
                words = shlex.split(match[0])[1:]
            except ValueError:  # the user's own text, which only looks like a command
                continue
            if words[0] not in _TAKE_NO_RUN:
                text = text[: match.start()] + self.command(words) + text[match.end() :]
        return text
