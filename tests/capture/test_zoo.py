"""Awkward models, each against plain autograd."""

import textwrap

import pytest
import torch
from safetensors.torch import load_file

# Each makes `w`, a leaf with several uses, and `loss`.
ZOO = {
    "reused": """
        model = nn.Linear(3, 3)
        w = model.weight
        loss = model(model(torch.randn(2, 3)).tanh()).sum()
    """,
    "sparse": """
        model = nn.Embedding(50, 3, sparse=True)
        w = model.weight
        loss = model(torch.tensor([1, 1, 4])).sin().sum() + model(torch.tensor([4, 7])).sum()
    """,
    "sparse_and_dense": """
        model = nn.Embedding(50, 3, sparse=True)
        w = model.weight
        loss = model(torch.tensor([1, 1, 4])).sin().sum() + w.square().sum()
    """,
    "sparse_operand": """
        w = torch.randn(4, 3, requires_grad=True)
        h = torch.eye(4).to_sparse() @ w
        loss = (h * h).sum() + w.sum()
    """,
    "complex": """
        w = torch.randn(3, dtype=torch.complex64, requires_grad=True)
        h = w * (1 + 2j)
        loss = (h * w.conj() + h.exp()).abs().sum() + (h @ torch.ones(3, 2, dtype=w.dtype)).imag.sum()
    """,
    "real_through_complex": """
        w = torch.randn(4, requires_grad=True)
        h = w * (1 + 2j)
        loss = (h * h + w).abs().sum()
    """,
    "half": """
        w = torch.ones(5000, dtype=torch.float16, requires_grad=True)
        loss = (w * 2000).float().sum() + (w * 3000).float().sum()
    """,
    "autocast": """
        model = nn.Linear(8, 8)
        w = model.weight
        with torch.autocast("cpu", torch.bfloat16):
            h = model(torch.randn(4, 8))
            loss = (h + model(h)).float().square().sum()
    """,
    "tiny": """
        w = torch.randn(2000, requires_grad=True)
        loss = (w * 1e-30).sum() + (w.sin() * 3e-30).sum()
    """,
    "huge": """
        w = torch.randn(2000, requires_grad=True)
        loss = (w * 1e30).sum() + (w.sin() * 3e30).sum()
    """,
    "empty_branch": """
        w = torch.randn(3, requires_grad=True)
        loss = (w[:0] * 2).sum() + w.sum()
    """,
    "attribute_called_variable": """
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.variable, ctx.name = h, "double"
                return 2 * h
            backward = staticmethod(lambda ctx, g: g.mul_(2))
        w = torch.randn(3, requires_grad=True)
        h = Double.apply(w)
        loss = (h.sin() + h.cos() + w * w).sum()
    """,
    "backward_gives_none": """
        class Stop(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: h.clone())
            backward = staticmethod(lambda ctx, g: None)
        w = torch.randn(3, requires_grad=True)
        loss = (Stop.apply(w.sin()) * w).sum()
    """,
    "gradient_penalty": """
        w = torch.randn(3, requires_grad=True)
        score = (w.sin() * w).sum()
        (slope,) = torch.autograd.grad(score, w, create_graph=True)
        loss = score + slope.square().sum()
    """,
    "module_backward_hook": """
        model = nn.Linear(3, 3)
        model.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
        w = torch.randn(3, requires_grad=True)
        h = model(w)
        loss = (h * h + w).sum()
    """,
}


def wide(tensor):
    tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


@pytest.mark.parametrize("animal", ZOO)
def test_every_command_agrees_with_autograd(animal, write, gradtrace):
    source = (
        "import torch\nfrom torch import nn\ntorch.manual_seed(1)" + textwrap.dedent(ZOO[animal]) + "loss.backward()"
    )
    write(source)
    exec(source, scope := {})
    expected = wide(scope["w"].grad)
    norm, error = expected.norm().item(), {"autocast": 0.02, "half": 1e-3}.get(animal, 1e-5)

    def ask(command):
        result = gradtrace(f"{command} train.py --json")
        assert result.code == 0 and "Warning:" not in result.err, result.err
        return result.json

    assert ask("grads --of w --save g.safetensors")["tensors"][0]["grad"]["norm"] == pytest.approx(norm, 1e-6, 0)
    assert torch.equal(wide(load_file("g.safetensors")["w"]), expected)
    (junction,) = ask("fanin --at w")["junctions"]
    assert sum(branch["share"] for branch in junction["branches"]) == pytest.approx(1, error)

    answer = ask("paths --from w --top 2 --save p.safetensors")
    parts = {name: wide(tensor) for name, tensor in load_file("p.safetensors").items() if name != "selected"}
    assert torch.equal(parts.pop("total"), expected)
    assert (sum(parts.values()) - expected).norm() <= error * norm
    first = next(part for name, part in parts.items() if name.startswith("1: "))
    assert answer["rows"][0]["share"] == pytest.approx((first / norm * expected / norm).sum().item(), error)

    edges = ask("flow --from w")["edges"]
    leaving = [edge["share"] for edge in edges if edge["source"] == junction["id"]]
    assert sorted(leaving) == pytest.approx(sorted(branch["share"] for branch in junction["branches"]), abs=error)


def test_frozen_and_unused_parameters_are_told_apart(write, gradtrace):
    write("""
        import torch
        from torch import nn
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("frozen", "used", "spare")})
        model.frozen.requires_grad_(False)
        loss = model.used(model.frozen(torch.ones(2))).sum()
        loss.backward()
    """)
    answer = gradtrace("leaves train.py --json").json
    assert [leaf["name"] for leaf in answer["leaves"]] == ["used.weight"]
    reasons = {missed["name"]: missed["reason"].split(":")[0] for missed in answer["unreached"]}
    assert reasons == {"frozen.weight": "frozen", "spare.weight": "unused"}


def test_several_roots_one_of_them_a_leaf(write, gradtrace):
    write("""
        import torch
        x, y = torch.tensor(1.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
        a = 2 * x
        b = a * 3 + y
        torch.autograd.backward([a, b, x], [torch.tensor(10.0), None, torch.tensor(100.0)])
    """)
    leaves = gradtrace("leaves train.py --json").json["leaves"]
    assert {leaf["name"]: leaf["grad"]["values"] for leaf in leaves} == {"x": [126], "y": [1]}
    answer = gradtrace("paths train.py --from x --json").json
    assert {row["label"]: row["grad"]["values"] for row in answer["rows"]} == {
        "x": [100],
        "x → a": [20],
        "x → a → b": [6],
    }
    by_edge = gradtrace("paths train.py --from x --by edge --json").json
    assert [(row["path_count"], row["grad"]["values"]) for row in by_edge["rows"]] == [("1", [100]), ("2", [26])]
    assert gradtrace("fanin train.py --at a --json").json["junctions"][0]["cancellation"] is None


def test_a_root_that_is_a_leaf(write, gradtrace):
    write("import torch\nx = torch.tensor(3.0, requires_grad=True)\nx.backward()")
    assert gradtrace("leaves train.py --json").json["leaves"][0]["grad"]["values"] == [1]
    assert gradtrace("ancestry train.py --from x --json").json["path_count"] == "1"
    assert gradtrace("paths train.py --from x --json").json["rows"][0]["grad"]["values"] == [1]
    assert gradtrace("fanin train.py --json").json["junctions"] == []
    assert gradtrace("flow train.py --json").json["edges"] == []


def test_an_output_of_chunk_is_no_ancestor_because_its_sibling_is(write, gradtrace):
    write("""
        import torch
        x = torch.ones(4, requires_grad=True)
        left, right = x.chunk(2)
        loss = left.sum()
        loss.backward()
    """)
    assert gradtrace("ancestry train.py --from left").code == 0
    assert gradtrace("ancestry train.py --from right").code == 1
    assert gradtrace("paths train.py --from right").code == 1
    assert gradtrace("paths train.py --from x --via right --json").json["selected"]["path_count"] == "0"
    assert gradtrace("grads train.py --of right --json").json["tensors"][0]["grad"] is None


def test_a_nan_spoils_only_its_own_row(write, gradtrace):
    write("""
        import torch
        x = torch.tensor([0.0, 4.0], requires_grad=True)
        h = x * 1
        loss = (h.sqrt() * 0 + 2 * h).sum()
        loss.backward()
    """)
    result = gradtrace("paths train.py --from x --json")
    assert [row["grad"]["values"] for row in result.json["rows"]] == [["nan", 0], [2, 2]]
    assert result.json["adjustment"] is None and {row["share"] for row in result.json["rows"]} == {None}
    assert "nan in 1 of 2" in gradtrace("fanin train.py").out
    assert "has no shares" in gradtrace("flow train.py").err
