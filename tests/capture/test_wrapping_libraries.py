"""A library may wrap the same functions as gradtrace, which puts frames between gradtrace's and the caller's."""

import pytest
import torch
from torch import nn

LIBRARY = """
import functools

def wrap(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
"""


@pytest.fixture(autouse=True)
def library(write, monkeypatch):
    monkeypatch.syspath_prepend(write(LIBRARY, "site-packages/profiling.py").parent)
    for owner, name in ((nn.Module, "__init__"), (nn.Module, "_call_impl"), (torch, "compile")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back


def test_a_layer_is_built_at_the_users_line(gradtrace, write):
    write("""
        import torch, profiling
        from torch import nn
        profiling.wrap(nn.Module, "__init__")
        profiling.wrap(nn.Module, "_call_impl")
        class Spare(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2))
        model = nn.ModuleDict({"used": nn.Linear(2, 2)})
        model["spare"] = Spare()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model["used"](torch.randn(3, 2)).square().sum().backward()
        optimizer.step()
    """)
    findings = gradtrace("check train.py --json").json["findings"]
    assert [(finding["kind"], finding["line"]) for finding in findings] == [("unused", 10)]


@pytest.mark.slow
def test_control_flow_is_still_one_node(gradtrace, write):
    write("""
        import torch, profiling
        profiling.wrap(torch, "compile")
        x = torch.ones(3, requires_grad=True)
        torch.cond(x.sum() > 0, lambda x: 2 * x, lambda x: 3 * x, (x,)).sum().backward()
    """)
    answer = gradtrace("leaves train.py --json").json
    assert answer["leaves"][0]["grad"]["norm"] == pytest.approx(2 * 3**0.5)
    assert not any("torch.compile was set" in remark for remark in answer["remarks"])
