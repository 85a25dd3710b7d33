"""Questions answered from a trace alone, without torch."""
