"""Runs a target, and decides where it stops."""

CHILD_VARIABLE = "GRADTRACE_ASSIGNMENT"  # tells a new Python that it is the child of a runner, and what to do
