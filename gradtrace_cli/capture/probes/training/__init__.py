"""Probes that follow the training loop from one backward call and step to the next."""
