"""`flow` goes forward with tangents and `paths --via` backward with lanes, so each checks the other."""

import pytest

SCRIPT = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h**3
    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g

class Once(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))

class InNumpy(Cube):
    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2 * g.numpy())

class Detaching(Cube):
    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0] ** 2 * (g + 2 * g.detach())

def heads(h, count=2):
    return h.unflatten(-1, (count, -1)).transpose(1, 2)

def attend(q, k, v, **settings):
    return F.scaled_dot_product_attention(q, k, v, **settings).transpose(1, 2).flatten(2)

class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.layer = nn.Linear(8, 8), {layer}
    def forward(self, h):
        return {forward}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Branch(), Branch(), nn.Linear(8, 1)
    def forward(self, h):
        h = h + self.first(h) / 2
        h = h + self.second(h) / 2
        return self.head(h + self.first(h.tanh()) / 2)

model = Net().to(torch.{dtype})
x = torch.randn(2, 4, 8, dtype=torch.{dtype}, requires_grad=True)
loss = model(x).sin().sum()
loss.backward()
"""
APPLIED = "self.layer(self.fc(h))"
LAYERS = {
    "attention": ("None", "attend(heads(self.fc(h)), heads(h), heads(h.sin()))"),
    "causal": ("None", "attend(heads(self.fc(h)), heads(h), heads(h), is_causal=True, scale=0.3)"),
    "masked": ("None", "attend(heads(self.fc(h)), heads(h), heads(h), attn_mask=torch.rand(4, 4) > 0.4)"),
    "grouped": ("None", "attend(heads(self.fc(h), 4), heads(h[..., :4]), heads(h[..., 4:]), enable_gqa=True)"),
    "encoder": ("nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)", APPLIED),
    "lstm": ("nn.LSTM(8, 8, batch_first=True)", APPLIED + "[0]"),
    "convolution": ("nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=2)", APPLIED),
    "transposed": ("nn.ConvTranspose2d(2, 2, 3, padding=1)", APPLIED),
    "batch_norm": ("nn.BatchNorm1d(4)", APPLIED),
    "layer_norm": ("nn.LayerNorm((4, 8))", APPLIED + " + F.layer_norm(h, [8]) + F.layer_norm(h, [8], h[0, 0])"),
    "log_softmax": ("None", "self.fc(h).log_softmax(-1) + h.log_softmax(1)"),
    "dropout": ("nn.Dropout(0.3)", APPLIED),
    "checkpoint": ("nn.Sequential(nn.GELU(), nn.Dropout())", "checkpoint(self.layer, self.fc(h), use_reentrant=False)"),
    "reentrant": (
        "nn.Sequential(nn.Linear(8, 8), nn.Tanh())",
        "checkpoint(self.layer, self.fc(h), use_reentrant=True)",
    ),
    "complex": ("None", "(torch.fft.fft(self.fc(h)) * torch.fft.fft(h).conj()).abs() / 8"),
    "custom": ("None", "Cube.apply(self.fc(h))"),
    "once_differentiable": ("None", "Once.apply(self.fc(h))"),
    "numpy": ("None", "InNumpy.apply(self.fc(h))"),
    "detaching": ("None", "Detaching.apply(self.fc(h))"),
}
WITHOUT_DOUBLE_BACKWARD = {"numpy", "detaching"}


def module_shares(result):
    assert result.code == 0 and "Warning" not in result.err, result.err
    return {row["module"]: row["share"] for row in result.json["modules"]}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_modules_share_is_that_of_the_paths_via_it(kind, write, gradtrace):
    layer, forward = LAYERS[kind]
    write(SCRIPT.format(layer=layer, forward=forward, dtype="float32"))
    result = gradtrace("flow train.py --from x --json")
    shares = module_shares(result)
    assert shares["head"] == pytest.approx(1, abs=1e-4)
    for module in ("first", "second.fc"):  # the first is called twice
        via = gradtrace(f"paths train.py --from x --via {module} --top 0 --json")
        assert "Warning" not in via.err
        assert shares[module] == pytest.approx(via.json["selected"]["share"], abs=1e-4)
    assert ("extra backward passes" in result.err) == (kind in WITHOUT_DOUBLE_BACKWARD)


@pytest.mark.parametrize("kind", ["attention", "lstm", "transposed", "batch_norm", "layer_norm", "reentrant", "numpy"])
def test_without_a_source_each_leaf_starts_with_its_part_of_the_squared_norm(kind, write, gradtrace):
    layer, forward = LAYERS[kind]
    write(SCRIPT.format(layer=layer, forward=forward, dtype="float64"))
    result = gradtrace("flow train.py --json")
    leaves = {leaf["id"]: leaf["grad"]["norm"] ** 2 for leaf in gradtrace("leaves train.py --json").json["leaves"]}
    balance = dict.fromkeys((edge[end] for edge in result.json["edges"] for end in ("source", "consumer")), 0.0)
    for edge in result.json["edges"]:
        balance[edge["source"]] += edge["share"]
        balance[edge["consumer"]] -= edge["share"]
    expected = {node: leaves.get(node, 0) / sum(leaves.values()) for node in balance}
    expected[max(balance, key=lambda node: int(node[1:]))] = -1
    assert balance == pytest.approx(expected, abs=1e-9)
    assert module_shares(result)["head"] == pytest.approx(1)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-25), ("float32", 1e25), ("float16", 300), ("bfloat16", 1)])
def test_shares_do_not_depend_on_the_size_of_the_gradient(dtype, size, write, gradtrace):
    write(f"""
        import torch
        x = torch.ones(3000, dtype=torch.{dtype}, requires_grad=True)
        loss = ((x * 3 + x * -1) * {size}).float().sum()
        loss.backward()
    """)
    result = gradtrace("flow train.py --from x --json")
    assert [edge["share"] for edge in result.json["edges"]] == pytest.approx(
        [1.5, -0.5, 1.5, -0.5, 1, 1, 1][: len(result.json["edges"])], abs=0.01
    )
    assert "Warning" not in result.err


def test_a_deep_chain_of_growth_and_decay_keeps_its_shares(write, gradtrace):
    write("""
        import torch
        x = torch.ones(4, requires_grad=True)
        h = x * 1e-30
        loss = (h * 3e25 + h * 1e25).sum()
        loss.backward()
    """)
    shares = [edge["share"] for edge in gradtrace("flow train.py --from x --json").json["edges"]]
    assert shares == pytest.approx([1, 0.75, 0.25, 0.75, 0.25, 1], abs=1e-4)


def test_a_zero_gradient_has_no_shares(write, gradtrace):
    write("import torch\nx = torch.ones(2, requires_grad=True)\nloss = (x - x).sum()\nloss.backward()")
    result = gradtrace("flow train.py --from x --json")
    assert {edge["share"] for edge in result.json["edges"]} == {None}
    assert "has no shares" in result.err


def test_a_hook_that_is_not_linear_is_spread_over_its_paths_and_said(write, gradtrace):
    write("""
        import torch
        x = torch.tensor(1.0, requires_grad=True)
        h = x * 1
        h.register_hook(lambda g: g.clamp(max=1))
        loss = 2 * h + 3 * h
        loss.backward()
    """)
    result = gradtrace("flow train.py --from x --json")
    assert [edge["share"] for edge in result.json["edges"]] == pytest.approx([1, 0.4, 0.6, 0.4, 0.6])
    assert "not linear changed the gradient at h" in result.err


def test_a_custom_backward_that_is_not_linear_is_spread_too(write, gradtrace):
    write("""
        import torch
        class Clip(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: h.clone())
            backward = staticmethod(lambda ctx, g: g.clamp(max=1))
        x = torch.tensor(1.0, requires_grad=True)
        h = Clip.apply(x)
        loss = 2 * h + 3 * h + 4 * h
        loss.backward()
    """)
    result = gradtrace("flow train.py --from x --json")
    assert [edge["share"] for edge in result.json["edges"]][:3] == pytest.approx([1, 2 / 9, 3 / 9])
    assert "not linear changed the gradient at h" in result.err and "Warning" not in result.err


def test_shares_that_cannot_be_conserved_get_a_warning(write, gradtrace):
    write("""
        import torch
        class ClippedSum(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: h.sum())
            backward = staticmethod(lambda ctx, g: g.clamp(max=1).expand(2))
        x = torch.ones(2, requires_grad=True)
        h = ClippedSum.apply(x)
        loss = 2 * h + 3 * h
        loss.backward()
    """)
    said = gradtrace("flow train.py --from x").err
    assert "need not add up" in said and "add up to 2 and not 1" in said and "as exact" not in said


def test_a_linear_hook_acts_on_branches_that_cancel(write, gradtrace):
    write("""
        import torch
        x = torch.tensor(1.0, requires_grad=True)
        h = x * 1
        h.register_hook(lambda g: g * 10)
        loss = 2 * h + -2 * h + 5 * x
        loss.backward()
    """)
    edges = gradtrace("flow train.py --from x --json").json["edges"]
    assert [edge["share"] for edge in edges][:3] == pytest.approx([0, 4, -4])


def test_several_roots_and_a_source_that_is_not_a_leaf(write, gradtrace):
    write("""
        import torch
        x = torch.tensor(1.0, requires_grad=True)
        h = x * 7
        a = 3 * h
        b = a * 2 + h
        torch.autograd.backward([a, b])
    """)
    edges = gradtrace("flow train.py --from h --json").json["edges"]
    assert [edge["share"] for edge in edges] == pytest.approx([0.9, 0.6, 0.6, 0.1])


def test_depth_limits_the_tree_and_says_so(sample, gradtrace):
    sample("residual_mlp.py")
    assert list(module_shares(gradtrace("flow residual_mlp.py --depth 1 --json"))) == ["stem", "blocks", "head"]
    assert "--depth 3 goes deeper" in gradtrace("flow residual_mlp.py --depth 2").out


@pytest.mark.parametrize(("name", "reason"), [("loss", "It is the root"), ("other", "unused")])
def test_a_source_that_nothing_flows_to_is_an_error(name, reason, write, gradtrace):
    write("import torch\nx, other = (torch.ones((), requires_grad=True) for _ in 'ab')\nloss = 2 * x\nloss.backward()")
    result = gradtrace(f"flow train.py --from {name}")
    assert result.code == 2 and reason in result.err
