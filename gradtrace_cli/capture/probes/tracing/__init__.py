"""Probes that write down what a trace shows: modules, cuts, flags, values, and the tensors that a question names."""
