"""Has the runner carry out a command's work in a child."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from gradtrace_cli.cli.output import ProgressBar
from gradtrace_cli.cli.process import Process
from gradtrace_cli.model.errors import NeedsOwnRunError, Outcome
from gradtrace_cli.run.child import Child, Host
from gradtrace_cli.run.guard.workspace import Workspace
from gradtrace_cli.run.runner import Job, Runner
from gradtrace_cli.targets.kinds import Target
from gradtrace_cli.targets.options import RunOptions


def diagnostic_job(process: Process, target: Target, options: RunOptions, hidden: Sequence[str]) -> Job:
    """`hidden` are files that the script is not to find."""
    folders = [os.getcwd(), os.path.dirname(os.path.realpath(target.where))]
    workspace = partial(Workspace, folders, options.write_to, options.allow_programs, hidden)
    return Job(process.words, process.out, workspace, is_diverted=not options.write, keeps_stdout=False)


def users_own_job(process: Process, keeps_stdout: bool) -> Job:
    return Job(process.words, process.out, None, is_diverted=False, keeps_stdout=keeps_stdout)


def in_child(process: Process, progress: ProgressBar, job: Job, work: Callable[[Host], Outcome]) -> Outcome:
    """In the parent, gives how the child ended. In the child, does the work."""
    if process.is_in_shell:
        raise NeedsOwnRunError("This needs a run from the start")
    if process.child is None:
        runner = Runner(job)
        started = runner.run()
        if not isinstance(started, Child):
            process.late_remarks = runner.remarks
            return started
        process.become(started)
    assert process.child is not None

    def leave(outcome: Outcome) -> NoReturn:
        progress.close()
        process.leave(outcome)

    process.err = process.child.begin(at_interrupt=lambda: leave(KeyboardInterrupt()))
    return work(Host(process.child, progress, process.say, process.show_error, leave, process.run_in))
