"""Norms and samples of tensors. They are computed on the device that has the tensor, and fetched in batches."""
