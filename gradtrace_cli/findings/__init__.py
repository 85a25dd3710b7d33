"""Reasons from a symptom, such as a parameter that never gets a gradient, back to the line that caused it."""
