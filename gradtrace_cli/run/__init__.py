"""Runs a target, and decides where it stops."""
