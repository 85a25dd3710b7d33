"""Standard output, standard error, Ctrl-C and the way out."""

from __future__ import annotations

import atexit
import gc
import io
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from os import _exit  # the real one: a script's own call is watched
from typing import TYPE_CHECKING, NoReturn, TextIO

from rich.text import Text

from gradtrace_cli.cli.suggestions import Suggestions
from gradtrace_cli.model.errors import GradtraceError, NeedsOwnRunError, UnknownNameError
from gradtrace_cli.targets.options import SpawnedRank

if TYPE_CHECKING:
    from gradtrace_cli.run.standstill import Standstill

INTERRUPTED = 130
INTERNAL_ERROR = 70

_SECONDS_AFTER_INTERRUPT = 2.0
_TRACEBACKS = ("Traceback", "  File")


class Process:
    def __init__(self, owned: bool, words: Sequence[str], rerun: Callable[[SpawnedRank], int]) -> None:
        """A process is `owned` if gradtrace is all that it runs, and not, say, one test among many."""
        self.owned = owned
        split = words.index("--") if "--" in words else len(words)
        self.arguments, self.script_arguments = list(words[:split]), list(words[split + 1 :])
        self.is_in_shell = False  # this stands for one of its lines
        self.standstill: Standstill | None = None  # the shell's script, which may be able to answer
        self.outcome: int | BaseException = 0
        self.out: TextIO = sys.stdout
        self.err: TextIO = sys.stderr
        self.rerun = rerun  # the same command, as a rank that the script has spawned
        self.spawned: SpawnedRank | None = None
        self.suggestions = Suggestions()
        self.ran_user_code = False
        self.stop_script: Callable[[], None] | None = None  # after this, it can neither train nor save
        self._leaving_with: int | None = None
        # Under torchrun every rank runs the same command, and one of them is enough to talk.
        self.rank = int(os.environ.get("RANK", "0")) if "TORCHELASTIC_RUN_ID" in os.environ else 0
        if isinstance(self.out, io.TextIOWrapper) and owned:
            self.out.reconfigure(errors="replace")

    def become(self, spawned: SpawnedRank) -> None:
        self.spawned, self.rank = spawned, spawned.number
        self.out = spawned.result.open("w", encoding="utf-8")

    def for_question(self, words: Sequence[str], standstill: Standstill | None) -> Process:
        question = Process(False, words, self.rerun)
        question.out, question.err = self.out, self.err
        question.is_in_shell, question.standstill = True, standstill
        return question

    def before_user_code(self) -> None:
        """Whatever the script prints, also from C or a child process, goes to standard error."""
        if self.is_in_shell:
            raise NeedsOwnRunError("This needs a run from the start")
        self.ran_user_code = True
        if self.owned and self.spawned is None:
            self.out.flush()
            self.out = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
        if self.owned:
            os.dup2(2, 1)
            signal.signal(signal.SIGINT, self._interrupt)

    def write(self, text: str) -> None:
        try:
            self.out.write(text)
            self.out.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.out.fileno())  # or Python tries again as it exits
            if not isinstance(error, BrokenPipeError):  # as under `| head`, where the exit code is still the answer
                raise GradtraceError(f"Cannot write the result: {error.strerror}.") from error

    def say(self, text: str) -> None:
        from gradtrace_cli.report.text import printable
        from gradtrace_cli.report.wrapping import wrapped

        lines = [self.suggestions.completed(Text(printable(text)))]
        if self.err.isatty() and not text.startswith(_TRACEBACKS):  # a terminal would cut a word at its edge
            lines = wrapped(lines[0], shutil.get_terminal_size().columns)
        with suppress(BrokenPipeError):
            print(*(line.plain for line in lines), sep="\n", file=self.err, flush=True)

    def note(self, text: str) -> None:
        if not self.rank:
            self.say(f"note: {text}")

    def exit_code(self, outcome: int | BaseException) -> int:
        """Every error is reported here, once."""
        if isinstance(outcome, int):
            return outcome
        if isinstance(outcome, KeyboardInterrupt):
            self.say("Interrupted.")
            return INTERRUPTED
        if isinstance(outcome, GradtraceError):
            text = str(outcome)
            if isinstance(outcome, UnknownNameError):
                self.suggestions.drop_options_blamed_in(text)
            self.say(text if text.startswith(_TRACEBACKS) else f"error: {text}")
            return outcome.exit_code
        import traceback

        self.say("".join(traceback.format_exception(outcome)))
        self.say("error: This is a fault in gradtrace, and not in your code. Please report it with the lines above.")
        return INTERNAL_ERROR

    def leave(self, outcome: int | BaseException) -> NoReturn:
        """End now. The script's threads may be running, and freeing a large graph one node at a time is slow."""
        if self._leaving_with is None:  # an exit handler that tries to save comes back here
            self._leaving_with = self.exit_code(outcome)
            with suppress(BaseException):
                if self.stop_script is not None:
                    self.stop_script()
                atexit._run_exitfuncs()
        for file in gc.get_objects():  # the script's log files
            if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError, RuntimeError):
                    file.flush()
        _exit(self._leaving_with)

    def _interrupt(self, *_: object) -> NoReturn:
        # The script may catch the interrupt, and then train on or save.
        timer = threading.Timer(_SECONDS_AFTER_INTERRUPT, _exit, [INTERRUPTED])
        timer.daemon = True
        timer.start()
        if self.stop_script is not None:
            self.stop_script()
        raise KeyboardInterrupt
