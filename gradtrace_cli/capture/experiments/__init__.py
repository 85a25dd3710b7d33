"""Experiments that run parts of the forward pass again, on copies."""
