"""Probes that make unusual ways of running torch traceable, and keep the program from noticing gradtrace."""
