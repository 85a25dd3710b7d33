"""Measures the gradients of a backward pass as it runs."""
