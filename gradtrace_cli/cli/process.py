"""One command line as it is carried out: its words, its streams and how it ends."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TextIO

from rich.text import Text

from gradtrace_cli.cli.streams import OneJsonObject, RealStdout
from gradtrace_cli.cli.suggestions import Suggestions
from gradtrace_cli.model.errors import (
    INTERNAL_ERROR,
    INTERRUPTED,
    Ending,
    Failure,
    GradtraceError,
    Outcome,
    UnknownNameError,
)
from gradtrace_cli.model.reporting import Stdout

if TYPE_CHECKING:
    from gradtrace_cli.run.child import Child
    from gradtrace_cli.run.policies.waiting_script import WaitingScript


class Process:
    """One command line as it is carried out. The parent, its child and each line of the shell have their own."""

    def __init__(self, words: Sequence[str], run_in: Callable[[Child], int], stdout: Stdout | None = None) -> None:
        """`run_in` carries out a child's command line."""
        self.words, self.run_in = list(words), run_in
        split = words.index("--") if "--" in words else len(words)
        self.arguments, self.script_arguments = list(words[:split]), list(words[split + 1 :])
        self.child: Child | None = None  # if this process is one
        self.is_in_shell = False  # this stands for one of its lines
        self.waiting_script: WaitingScript | None = None  # the shell's script, which may be able to answer
        self.outcome: Outcome = 0
        self.late_remarks: list[str] = []  # those that are known only once the script has ended
        self.err: TextIO = sys.stderr
        self.suggestions = Suggestions()
        # Under torchrun every rank runs the same command, and one of them is enough to talk.
        self.rank = int(os.environ.get("RANK", "0")) if "TORCHELASTIC_RUN_ID" in os.environ else 0
        self.out = stdout or RealStdout(sys.stdout)
        if "--json" in self.arguments:
            self.out = OneJsonObject(self.out)

    def become(self, child: Child) -> None:
        self.child = self.out = child
        self.rank = self.rank if child.rank is None else child.rank.number

    def runs_target(self) -> bool:
        return self.child is not None

    def for_question(self, words: Sequence[str], script: WaitingScript | None, stdout: Stdout) -> Process:
        question = Process(words, self.run_in, stdout)
        question.err, question.is_in_shell, question.waiting_script = self.err, True, script
        return question

    def say(self, text: str, as_it_is: bool = False) -> None:
        from gradtrace_cli.report.text import printable
        from gradtrace_cli.report.wrapping import wrapped

        lines = [self.suggestions.completed(Text(printable(text)))]
        if self.err.isatty() and not as_it_is:  # a terminal would cut a word at its edge
            lines = wrapped(lines[0], shutil.get_terminal_size().columns)
        with suppress(BrokenPipeError):
            print(*(line.plain for line in lines), sep="\n", file=self.err, flush=True)

    def note(self, text: str) -> None:
        if not self.rank:
            self.say(f"note: {text}")

    def show_error(self, error: BaseException) -> Ending:
        """Every error is shown here, once."""
        if isinstance(error, KeyboardInterrupt):
            self.say("Interrupted.")
            return Ending(INTERRUPTED, Failure.of(error))
        if isinstance(error, GradtraceError):
            if isinstance(error, UnknownNameError):
                self.suggestions.drop_options_blamed_in(str(error))
            self.say(error.traceback or f"error: {error}", as_it_is=bool(error.traceback))
            failure = Failure.of(error)
            return Ending(
                error.exit_code, failure._replace(message=self.suggestions.completed(Text(failure.message)).plain)
            )
        import traceback

        self.say("".join(traceback.format_exception(error)), as_it_is=True)
        self.say("error: This is a fault in gradtrace, and not in your code. Please report it with the lines above.")
        return Ending(INTERNAL_ERROR, Failure.of(error))

    def ending_of(self, outcome: Outcome) -> Ending:
        if isinstance(outcome, BaseException):
            return self.show_error(outcome)
        return Ending(outcome) if isinstance(outcome, int) else outcome

    def leave(self, outcome: Outcome) -> NoReturn:
        """Ends the child now, with the script where it is."""
        assert self.child is not None
        self.child.leave(self.ending_of(outcome))

    def finish(self) -> Ending:
        """Says what is left to say of the `outcome`."""
        ending = self.ending_of(self.outcome)
        if self.child is not None:
            self.child.announce(ending)
            return ending
        said = ending.failure.message if ending.failure else ""
        remarks = [remark for remark in self.late_remarks if remark not in said]
        for remark in remarks:
            self.note(remark)
        if isinstance(self.out, OneJsonObject) and not self.rank:
            try:
                self.out.release(ending.failure, remarks)
            except GradtraceError as error:
                return self.show_error(error)
        return ending
