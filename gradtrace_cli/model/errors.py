"""The errors that users see as a message and an exit code, never as a traceback."""


class GradtraceError(Exception):
    """Bad usage, a bad name or a bad file."""

    exit_code = 2


class UnknownNameError(GradtraceError):
    """No naming rule matches."""


class TargetError(GradtraceError):
    """The user's code failed before there was anything to inspect."""

    exit_code = 3


class NeedsOwnRunError(GradtraceError):
    """In the shell: the run that is paused cannot give this answer. The message says why."""
