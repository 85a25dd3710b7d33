"""Parses, matches, shortens and rolls the names of tensors and modules. No other package does any of that."""
