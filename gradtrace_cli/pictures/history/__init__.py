"""Draws a history: the loss above a heat map of layers by steps."""
