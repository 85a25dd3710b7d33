"""The shell's loop. Each line goes through the program's own commands, so a new command needs nothing here."""

from __future__ import annotations

import difflib
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from typing import TYPE_CHECKING, Any

from gradtrace_cli.cli.execution import execute
from gradtrace_cli.cli.request import OutputFile, Request
from gradtrace_cli.cli.shell.completion import Completions
from gradtrace_cli.cli.shell.interrupts import Interrupts
from gradtrace_cli.cli.shell.lines import Lines
from gradtrace_cli.cli.shell.words import Line, parse_line
from gradtrace_cli.cli.streams import Collected
from gradtrace_cli.cli.suggestions import on_the_run
from gradtrace_cli.findings.checker import Checker
from gradtrace_cli.model.errors import GradtraceError, NeedsOwnRunError, Outcome
from gradtrace_cli.model.files import on_real_disk, written_whole
from gradtrace_cli.model.replacing import FileKind
from gradtrace_cli.model.reporting import Remarks, Stdout
from gradtrace_cli.model.trace import Trace
from gradtrace_cli.names.resolve import Resolver
from gradtrace_cli.names.spelling import parse_name
from gradtrace_cli.report.table import Table
from gradtrace_cli.targets.remembered import command_line

if TYPE_CHECKING:
    from gradtrace_cli.run.policies.waiting import Waiting
    from gradtrace_cli.run.policies.waiting_script import WaitingScript
    from gradtrace_cli.run.state import RunState

_OWN_COMMANDS = {
    "next": "`next [N]` lets the script go on by one backward call, or by N.",
    "help": "`help COMMAND` lists a command's options.",
    "quit": "Stop the script and leave, as Ctrl-D does.",
}
_HELP_FLAGS = {"-h", "--help"}
_WAYS_TO_HELP = {"help", "?", *_HELP_FLAGS}
_WAYS_OUT = {"quit", "exit", "q", "quit()", "exit()"}


class Conversation:
    """One run of `gradtrace shell`."""

    def __init__(self, request: Request, program: Any) -> None:
        if request.process.is_in_shell:
            raise GradtraceError("This is already a shell. `quit` leaves it.")
        self._request, self._process, self._program = request, request.process, program
        self._commands = {name: command for name, command in program.commands.items() if name != "shell"}
        self._lines = Lines(sys.stdin, self._process.err)
        self._interrupts = Interrupts(self._process.runs_target)
        self._environment = dict(os.environ)  # as it is before the script can change it
        self._policy: Waiting | None = None  # in the child
        self._has_greeted = False

    def hold(self, sources: Sequence[str]) -> Outcome:
        request = self._request
        for name in sources:
            parse_name(name)
        if request.is_saved:
            self._converse(request.saved_inquiry().trace, "gradtrace> ")
            return 0

        def make_policy(state: RunState, finish: Callable[[], None]) -> Waiting:
            from gradtrace_cli.run.policies.waiting import Waiting

            self._policy = Waiting(state, finish, sources)
            return self._policy

        with self._lines.kept_from_script():
            return request.run(make_policy, partial(self._at_call, sources), request.options.step, Checker())

    @property
    def _script(self) -> WaitingScript | None:
        """None for a saved trace."""
        return None if self._policy is None else self._policy.script

    def _at_call(self, sources: Sequence[str], state: RunState) -> int:
        policy, script, child = self._policy, self._script, self._process.child
        assert policy is not None and script is not None and child is not None
        if state.ranks.count > 1 or child.rank is not None:
            raise GradtraceError(
                "The shell needs one process, and the script runs several ranks. `gradtrace record` keeps a trace of "
                "each, which the shell can open."
            )
        if not self._has_greeted:
            script.check_known(sources)
        self._process.say(script.description)
        self._interrupts.end_the_question()
        calls = self._converse(script.trace, f"call {state.options.step}> ")
        if calls is None:
            self._interrupts.as_usual()
            return 0
        self._interrupts.call_once(policy.stop_at_next_call)
        return policy.go_on(calls)

    def _converse(self, trace: Trace, prompt: str) -> int | None:
        """Gives the number of calls to go on by, or None to leave."""
        if self._lines.is_typed and not self._has_greeted:
            self._process.say("Type a command without its target, such as `leaves`. `help` lists them; Tab completes.")
        self._has_greeted = True
        completions = Completions(self._commands, _OWN_COMMANDS, trace)
        while True:
            try:
                text = self._lines.read(prompt, completions)
                line = Line(["quit"]) if text is None else parse_line(text)
                if not line.words:
                    continue
                command, *rest = line.words
                if command in _WAYS_OUT:
                    return None
                if command == "next" and _HELP_FLAGS.isdisjoint(rest):
                    return self._calls_to_go(rest)
                if command not in (*self._program.commands, *_OWN_COMMANDS, *_WAYS_TO_HELP):
                    raise self._no_such_command(command, text or "", trace)
                if line.file is None:
                    self._carry_out(line.words, self._process.out)
                else:
                    self._carry_out_into(line.words, line.file)
            except (GradtraceError, KeyboardInterrupt) as error:
                self._process.show_error(error)

    def _calls_to_go(self, given: list[str]) -> int:
        if self._script is None or not self._script.has_more_calls:
            raise GradtraceError("There is no later call: `next` is for a script that is waiting at a backward call.")
        count = " ".join(given) or "1"
        if not count.isdecimal() or len(count) > 18 or int(count) < 1:
            raise GradtraceError(f"`next` takes a number of backward calls, from 1 up, and not '{count}'.")
        return int(count)

    def _no_such_command(self, command: str, text: str, trace: Trace) -> GradtraceError:
        """Those who are used to a debugger type a variable's name."""
        name = text.strip()
        if Resolver(trace, Remarks()).knows(name):
            return GradtraceError(
                f"{name} is a tensor's name, and not a command. Try `grads --of {shlex.quote(name)}`."
            )
        near = difflib.get_close_matches(command, [*self._commands, *_OWN_COMMANDS])
        hint = f"Did you mean {', '.join(near)}?" if near else "`help` lists them."
        return GradtraceError(f"There is no command '{command}'. {hint}")

    def _carry_out_into(self, words: list[str], file: Path) -> None:
        """A question that fails leaves the file as it was."""
        output = OutputFile(file, FileKind.TEXT, "remove it first")
        self._request.check_output(output)
        answer = Collected()
        if self._carry_out(words, answer) and answer.text:
            self._request.make_way_for(output)
            with written_whole(file) as written:
                written.write_text(answer.text, encoding="utf-8")
            self._process.say(f"Wrote {file}")

    def _carry_out(self, words: list[str], out: Stdout) -> bool:
        """Gives whether there was an answer."""
        if words[0] not in self._program.commands:
            topic = words[1].lower() if words[1:] else None
            if topic is None or topic not in self._commands:
                out.write(self._help())
                return True
            words = [topic, "--help"]
        arguments = self._with_target(words)
        question, help_text = self._process.for_question(arguments, self._script, out), io.StringIO()
        # The parser prints help and usage errors by itself, and the script may have redirected either stream.
        help_goes_to = redirect_stdout(help_text) if _HELP_FLAGS.intersection(words) else nullcontext()
        with help_goes_to, redirect_stderr(question.err):
            execute(self._program, question)
        if help_text.getvalue():
            out.write(help_text.getvalue())
        if isinstance(question.outcome, NeedsOwnRunError):
            return self._run_apart(arguments, str(question.outcome), out)
        return question.finish().failure is None

    def _with_target(self, words: list[str]) -> list[str]:
        """A line that names a target is a whole command already, as those that answers suggest are."""
        own = words[: words.index("--")] if "--" in words else words
        given = self._program.commands[words[0]].make_context(words[0], own[1:], resilient_parsing=True).params
        if "target" not in given or given["target"] or given.get("module"):
            return words
        options = self._request.options if "step" in given else replace(self._request.options, step=1)
        invocation = replace(options.invocation, arguments=words[len(own) + 1 :] or options.invocation.arguments)
        return on_the_run(own, command_line(invocation, options.flags))

    def _run_apart(self, arguments: list[str], reason: str, out: Stdout) -> bool:
        self._process.note(f"{reason}, so the target runs once more, by itself:\n  gradtrace {shlex.join(arguments)}")
        with self._interrupts.left_to_child():
            done = on_real_disk(_run_gradtrace, arguments, self._environment, out.is_terminal)
        out.write(done.stdout or "")
        return done.returncode in (0, 1)

    def _help(self) -> str:
        table = Table("", "")
        for name, command in self._commands.items():
            table.add_row(name, command.get_short_help_str(limit=200))
        table.add_section()
        for name, text in _OWN_COMMANDS.items():
            table.add_row(name, text)
        table.add_row("> FILE", "At the end of a line, writes the answer to a file.")
        return "".join(f"{line.plain}\n" for line in table.lines(80))


def _run_gradtrace(arguments: list[str], environment: dict[str, str], to_terminal: bool) -> CompletedProcess[str]:
    command, stdout = [sys.executable, "-m", "gradtrace_cli", *arguments], None if to_terminal else subprocess.PIPE
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=stdout, env=environment, encoding="utf-8")
