"""Judges a run step by step. `monitor.py` has the list of detectors, and each other file has one of them."""
