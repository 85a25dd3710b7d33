"""Reads the user's program: call stacks, variables, and the numbers that leave torch."""
