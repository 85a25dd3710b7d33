"""The plain twin: checkpoints, custom Functions and operators against plain autograd on the same calls."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

BLOCK = "block = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.3), nn.Linear(32, 8))\n"
RECOMPUTE = """
class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, h):
        ctx.run, ctx.state = run, torch.get_rng_state()
        ctx.save_for_backward(h)
        return run(h)
    @staticmethod
    def backward(ctx, grad):
        h = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng():
            pass  # fix: torch.set_rng_state(ctx.state)
            out = ctx.run(h)
        out.backward(grad)
        return None, h.grad
train(lambda: F.mse_loss(head(Recompute.apply(lambda h: block(h), enc(x))), y), enc, block, head)  # <-
"""
FAULTS = {
    "redrawn dropout": BLOCK
    + """
def step():
    h = checkpoint(block, enc(x), use_reentrant=False, preserve_rng_state=False)  # <- # fix: h = checkpoint(block, enc(x), use_reentrant=False)
    return F.mse_loss(head(h), y)
train(step, enc, block, head)
""",
    "redrawn dropout, reentrant": BLOCK
    + """
def step():
    h = checkpoint(block, enc(x), use_reentrant=True, preserve_rng_state=False)  # <- # fix: h = checkpoint(block, enc(x), use_reentrant=True)
    return F.mse_loss(head(h), y)
train(step, enc, block, head)
""",
    "a generator of its own": """
own = torch.Generator()
def noisy(h):
    return (h * torch.rand(h.shape, generator=own)).tanh()  # fix: return (h * torch.rand(h.shape)).tanh()
def step():
    h = checkpoint(noisy, enc(x), use_reentrant=False)  # <-
    return F.mse_loss(head(h), y)
train(step, enc, head)
""",
    "a loop variable that is bound late": """
layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
def step():
    h = enc(x)
    for layer in layers:
        h = h + checkpoint(lambda h: layer(h).tanh(), h, use_reentrant=False)  # <- # fix: h = h + checkpoint(lambda h, layer=layer: layer(h).tanh(), h, use_reentrant=False)
    return F.mse_loss(head(h), y)
train(step, enc, layers, head)
""",
    "a recomputation by hand": BLOCK + RECOMPUTE,
    "state that a later call replaces": """
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.kept = Cube  # fix: ctx.kept = ctx
        ctx.kept.slope = 3 * h * h
        return h * h * h
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept.slope
def step():
    h = Cube.apply(enc(x))  # <-
    return F.mse_loss(head(Cube.apply(h.cos())), y)
train(step, enc, head, lr=0.001)
""",
    "a fused loss that reads one gradient": """
class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return error.square().sum(1)
    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad[0]  # <- # fix: return 2 * ctx.saved_tensors[0] * grad[:, None]
train(lambda: (Squares.apply(head(enc(x)) - y) * torch.linspace(0.1, 1, 16)).mean(), enc, head)
""",
    "a custom operator": """
import uuid
@torch.library.custom_op(f"tests::cube_{uuid.uuid4().hex}", mutates_args=())
def cube(h: torch.Tensor) -> torch.Tensor:
    return h**3
def slope(ctx, grad):
    return grad * 3 * ctx.saved_tensors[0]  # <- # fix: return grad * 3 * ctx.saved_tensors[0] ** 2
cube.register_autograd(slope, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))
train(lambda: F.mse_loss(head(cube(enc(x))), y), enc, head, lr=0.001)
""",
}
HEALTHY = {
    "shared weights under autocast": BLOCK
    + """
def step():
    with torch.autocast("cpu", torch.bfloat16):
        h = enc(x)
        for _ in range(3):
            h = h + checkpoint(block, h, use_reentrant=False)
        return F.mse_loss(head(h).float(), y)
train(step, enc, block, head)
""",
    "an output that is used inside too": """
inner = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
def both(h):
    first = inner(h)
    return first, checkpoint(torch.sin, first * 2, use_reentrant=False)
def step():
    first, second = checkpoint(both, enc(x), use_reentrant=False)
    return F.mse_loss(head(first + second), y)
train(step, enc, inner, head)
""",
    "a root found by bisection": """
class CubeRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        low, high = torch.zeros_like(h), h + 1
        for _ in range(50):
            middle = (low + high) / 2
            over = middle**3 > h
            low, high = torch.where(over, low, middle), torch.where(over, middle, high)
        ctx.save_for_backward(low)
        return low.clone()
    @staticmethod
    def backward(ctx, grad):
        return grad / (3 * ctx.saved_tensors[0] ** 2)
train(lambda: F.mse_loss(head(CubeRoot.apply(enc(x).exp())), y), enc, head)
""",
    "a forward that is partly NumPy": """
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        gate = torch.from_numpy(1 / (1 + np.exp(-h.detach().numpy())))
        ctx.save_for_backward(h, gate)
        return h * gate
    @staticmethod
    def backward(ctx, grad):
        h, gate = ctx.saved_tensors
        return grad * gate * (1 + h * (1 - gate))
train(lambda: F.mse_loss(head(Swish.apply(enc(x))), y), enc, head)
""",
}
NOTES = {
    "a hook inside a checkpoint": """
def clipped(h):
    h = h.tanh()
    if h.requires_grad:
        h.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return h * 2
train(lambda: F.mse_loss(head(checkpoint(clipped, enc(x), use_reentrant=False)), y), enc, head)
""",
    "a fused loss whose gradients are all alike": FAULTS["a fused loss that reads one gradient"].replace(
        " * torch.linspace(0.1, 1, 16)", ""
    ),
    "a clip that only the real gradient reaches": """
class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * 2
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.clamp(-20, 20)
train(lambda: 1e4 * F.mse_loss(head(Clipped.apply(enc(x))), y), enc, head, lr=1e-5)
""",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_gradient_is_found_and_confirmed(verdicts, name):
    assert verdicts.fault(FAULTS[name], "wrong_backward")["confirmed"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_right_one_is_checked_and_silent(verdicts, name):
    assert verdicts.healthy(HEALTHY[name], "wrong_backward") == []


@pytest.mark.parametrize("name", NOTES)
def test_one_that_looks_meant_is_a_note(verdicts, name):
    assert len(verdicts.healthy(NOTES[name], "wrong_backward")) == 1


def test_the_difference_is_the_one_that_torch_gives(verdicts):
    source = """
import torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(3)
w = torch.randn(200, requires_grad=True)
checkpoint(lambda w: torch.dropout(w, 0.5, True).sin(), w, use_reentrant=False, preserve_rng_state=False).sum().backward()
"""
    gradients = []
    for preserves in (False, True):
        torch.manual_seed(3)
        w = torch.randn(200, requires_grad=True)
        out = checkpoint(
            lambda w: torch.dropout(w, 0.5, True).sin(), w, use_reentrant=False, preserve_rng_state=preserves
        )
        gradients += torch.autograd.grad(out.sum(), w)
    expected = (gradients[0] - gradients[1]).norm() / max(gradient.norm() for gradient in gradients)
    (found,) = verdicts.of(source)["findings"]
    assert int(re.search(r"differs from that one by (\d+)%", found["confirmed"])[1]) == round(100 * expected.item())


def test_what_neither_experiment_can_run_is_not_called_checked(verdicts):
    body = """
class Outside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, h):
        return torch.from_numpy(run(h.detach().numpy()))
    @staticmethod
    def backward(ctx, grad):
        return None, grad
train(lambda: F.mse_loss(head(Outside.apply(lambda h: h + 1, enc(x))), y), enc, head)
"""
    verdicts.healthy(body, "wrong_backward", checked=False)
