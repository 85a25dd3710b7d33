"""Runs a command with its target in this process, which saves importing torch and other libraries again.

It stands in for the runner, so nothing is diverted or guarded. Tests of that, of exits or of signals need a child.
"""

import os
import sys
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from unittest import mock

import torch

from gradtrace_cli.cli import launching, main
from gradtrace_cli.model.errors import Unwinding
from gradtrace_cli.run.child import Assignment, Child
from gradtrace_cli.run.runner import Desk
from gradtrace_cli.targets import module_path


class _SameProcess(Child):
    def __init__(self, assignment, desk):
        super().__init__(assignment)
        self._desk = desk

    def call(self, method, *args):
        return getattr(self._desk, method)(*args)

    def begin(self, at_interrupt):
        return sys.stderr

    importing_torch = nullcontext

    def leave(self, ending):
        self.announce(ending)
        raise Unwinding(ending.code)


class _Runner:
    remarks = ()

    def __init__(self, stdin, job):
        self._stdin, self._job = stdin, job

    def run(self):
        job, desk = self._job, Desk(self._job.stdout, stop=None)
        assignment = Assignment(job.words, None, job.stdout.is_terminal, job.stdout.encoding, None, False, False)
        with _put_back(), redirect_stdout(sys.stdout if job.keeps_stdout else sys.stderr), suppress(SystemExit):
            sys.stdin = self._stdin  # as a new process would have it
            main.run_in(_SameProcess(assignment, desk))
        return desk.ending


@contextmanager
def _put_back():
    before, folder = (sys.argv, list(sys.path), sys.modules["__main__"]), os.getcwd()
    try:
        with torch.enable_grad():
            yield
    finally:
        module_path.take_back()
        sys.argv, sys.path[:], sys.modules["__main__"] = before
        os.chdir(folder)


def run(words):
    with mock.patch.object(launching, "Runner", partial(_Runner, sys.stdin)):
        return main.run(words)
