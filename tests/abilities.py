"""Marks for the tests that need what only some versions of torch can do."""

import pytest
import torch

needs_fsdp = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP on this torch's CPU")
