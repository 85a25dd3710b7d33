"""`split --by sample`, against one plain backward pass for each sample in float64."""

import csv
import io
import random
import textwrap

import pytest
import torch
from programs import LINEAR_HOOKS, random_program
from test_split_terms import column, flat_gradient
from torch.utils.checkpoint import checkpoint

import gradtrace_cli as gt

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
double = dict(dtype=torch.float64)
net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
x, y, labels = torch.randn(6, 4, **double), torch.rand(6, 3, **double), torch.tensor([0, 1, 2, 2, 1, 0])
"""
LANGUAGE_MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head.weight = self.embed.weight

    def forward(self, ids, targets):
        global logits
        logits = self.head(self.block(self.embed(ids)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

net, ids, targets = Model().double(), torch.randint(7, (3, 5)), torch.randint(7, (3, 5))
targets[1, 3:] = -100
loss = net(ids, targets)
tokens = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
"""
NONE = "reduction='none'"
DECAY = "sum(p.square().sum() for p in net.parameters())"

# How a loss is written; each sample's own loss; and what each adds to the loss, if that is not a sixth of its own.
LOSSES = {
    "cross entropy": ("F.cross_entropy(out, labels)", f"F.cross_entropy(out, labels, {NONE})", None),
    "class weights": (
        "F.cross_entropy(out, labels, y[0])",
        f"F.cross_entropy(out, labels, {NONE})",
        f"F.cross_entropy(out, labels, y[0], {NONE}) / y[0][labels].sum()",
    ),
    "mse": ("F.mse_loss(out, y)", "(out - y).square().mean(1)", None),
    "l1": ("F.l1_loss(out, y)", "(out - y).abs().mean(1)", None),
    "huber": ("F.huber_loss(out, y, delta=0.3)", f"F.huber_loss(out, y, delta=0.3, {NONE}).mean(1)", None),
    "smooth l1": ("F.smooth_l1_loss(out, y, beta=0.3)", f"F.smooth_l1_loss(out, y, beta=0.3, {NONE}).mean(1)", None),
    "logits": (
        "F.binary_cross_entropy_with_logits(out, y, pos_weight=y[0])",
        f"F.binary_cross_entropy_with_logits(out, y, pos_weight=y[0], {NONE}).mean(1)",
        None,
    ),
    "a sum": (
        "F.binary_cross_entropy(out.sigmoid(), y, reduction='sum')",
        f"F.binary_cross_entropy(out.sigmoid(), y, {NONE}).sum(1)",
        "own",
    ),
    "by hand": ("-(y * out.log_softmax(1)).mean()", "-(y * out.log_softmax(1)).mean(1)", None),
    "accumulated": ("(out - y).square().sum(1).mean() / 4", "(out - y).square().sum(1)", "own / 24"),
    "a mean and a sum": (
        "F.mse_loss(out, y) + 0.5 * out.exp().sum() / 6",
        "(out - y).square().mean(1) + 0.5 * out.exp().sum(1)",
        None,
    ),
}


@pytest.fixture
def script(write):
    """Writes a script that ends in backward, and gives the variables of a plain run that stops before it."""

    def script(ending, prelude=PRELUDE):
        source = f"{prelude}{textwrap.dedent(ending)}\n"
        write(f"{source}loss.backward()\n")
        plain = {}
        exec(source, plain)
        return plain

    return script


def in_order(answer, tensor=None):
    parts = [part for part in answer["parts"] if part["index"] is not None and tensor in (None, part["tensor"])]
    return sorted(parts, key=lambda part: part["index"])


def assert_matches(answer, scalars, loss, tensors, at=None):
    """Backward from each scalar gives one sample's gradient."""
    total, parts = flat_gradient(loss, tensors), in_order(answer, at)
    for part, scalar in zip(parts, scalars, strict=True):
        own = flat_gradient(scalar, tensors)
        assert part["share"] == pytest.approx(float(own @ total / (total @ total)), abs=1e-10)
        if part["grad"] is not None and own.norm() > 1e-12:
            expected = [float(own.norm()), float(own @ total / own.norm() / total.norm())]
            assert [part["grad"]["norm"], part["cosine"]] == pytest.approx(expected, abs=1e-10)
    assert answer["total"]["norm"] == pytest.approx(float(total.norm()), rel=1e-10)
    assert sum(column(answer, "share")) == pytest.approx(1)
    assert not any("Warning" in remark for remark in answer["remarks"])


def seeded(loss, tensor, axis=0):
    """Scalars whose backward passes start with one position of the tensor's gradient, before its hooks."""
    (gradient,) = torch.autograd.grad(loss, tensor, retain_graph=True)
    return [product.sum() for product in (gradient * tensor).unbind(axis)]


def own_losses(answer, tensor=None):
    return [part["loss"] for part in in_order(answer, tensor)]


@pytest.mark.parametrize("form", LOSSES)
def test_shares_and_own_losses_are_exact_with_batch_norm(gradtrace, script, form):
    loss, own, added = LOSSES[form]
    plain = script(f"out = net(x)\nloss = {loss}")
    plain["own"] = eval(own, plain)
    answer = gradtrace("split train.py --by sample --norms --top 4 --json").json
    assert_matches(answer, eval(added or "own / 6", plain), plain["loss"], list(plain["net"].parameters()))
    assert own_losses(answer) == pytest.approx(plain["own"].tolist())
    assert column(answer, "share") == sorted(column(answer, "share"), key=abs, reverse=True)
    assert [grad is not None for grad in column(answer, "grad")] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(out @ out.T, torch.arange(6))",
        "F.mse_loss(out, y).sqrt()",
        "F.mse_loss(out.flip(0), y)",
        "F.mse_loss(out.T, y.T)",
        "F.cross_entropy(out, labels, label_smoothing=0.1)",
    ],
)
def test_no_own_loss_is_claimed_where_the_elements_are_not_the_samples(gradtrace, script, loss):
    plain = script(f"out = net(x)\nloss = {loss}")
    answer = gradtrace("split train.py --by sample --json").json
    assert_matches(answer, seeded(plain["loss"], plain["out"]), plain["loss"], list(plain["net"].parameters()))
    assert own_losses(answer) == [None] * 6


@pytest.mark.parametrize(
    "norm",
    [
        "nn.BatchNorm2d(3)",
        "nn.BatchNorm2d(3).eval()",
        "nn.BatchNorm2d(3, affine=False)",
        "nn.BatchNorm2d(3, track_running_stats=False).eval()",
        "nn.InstanceNorm2d(3, affine=True)",
        "nn.GroupNorm(1, 3)",
    ],
)
def test_each_kind_of_norm_first_and_after_a_convolution(gradtrace, script, norm):
    plain = script(f"""
        net = nn.Sequential({norm}, nn.Conv2d(3, 3, 2), {norm}, nn.Tanh(), nn.Flatten()).double()
        for tensor in filter(torch.is_floating_point, net.state_dict().values()):
            tensor.uniform_(0.5, 1.5)
        own = net(torch.randn(4, 3, 3, 3, **double)).sin().mean(1)
        loss = own.mean()
    """)
    answer = gradtrace("split train.py --by sample --json").json
    assert_matches(answer, plain["own"] / 4, plain["loss"], list(plain["net"].parameters()))
    assert answer["remarks"] == []


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(gradtrace, script, seed):
    program, chance = random_program(seed, hooks=LINEAR_HOOKS if seed % 2 else ()), random.Random(seed)
    lines = [line for line in program.source.splitlines() if not line.startswith("loss")]
    plain = script(
        f"out = v6 * 1\nloss = out.sin().sum() + {chance.choice(program.variables)}.cos().sum()",
        "\n".join([*lines, ""]),
    )
    axis = chance.randrange(2)
    answer = gradtrace(
        f"split train.py --by sample --at out --axis {axis} --of v0 --of net --of v2 --norms --json"
    ).json
    tensors = [plain["v0"], *plain["net"].parameters(), plain["v2"]]
    assert_matches(answer, seeded(plain["loss"], plain["out"], axis), plain["loss"], tensors)


@pytest.mark.parametrize(
    ("flags", "sums"),
    [("", "t.sum(1)"), ("--axis 1", "t.sum(0)"), ("--axis 1 --axis 0", "t.flatten()"), ("--at 'logits[1]'", "t[1]")],
)
def test_samples_and_tokens_of_a_model_that_returns_its_own_loss(gradtrace, script, flags, sums):
    plain = script(LANGUAGE_MODEL)
    losses, counts = (eval(sums, {"t": t}) for t in (plain["tokens"], plain["targets"] >= 0))
    answer = gradtrace(f"split train.py --by sample --norms --json {flags}").json
    assert_matches(answer, losses / 13, plain["loss"], list(plain["net"].parameters()))
    expected = [loss / count if count else None for loss, count in zip(losses.tolist(), counts.tolist(), strict=True)]
    assert own_losses(answer) == pytest.approx(expected)
    if flags:
        assert gradtrace("grads", "train.py", "--of", answer["parts"][0]["label"]).code == 0


def test_a_weight_decay_is_the_rest_even_if_a_weight_has_as_many_rows_as_the_batch(gradtrace, script):
    plain = script(f"out = net(x)\nown = (out - y).square().sum(1)\nloss = own.sum() / 6 + 0.1 * {DECAY}")
    answer = gradtrace("split train.py --by sample --json").json
    assert_matches(answer, plain["own"] / 6, plain["loss"], list(plain["net"].parameters()))
    assert (answer["parts"][-1]["label"], own_losses(answer)) == ("(the rest)", pytest.approx(plain["own"].tolist()))


def test_a_loss_on_the_tokens_of_an_inner_layer_is_the_rest(gradtrace, script):
    plain = script("""
        net = nn.ModuleDict(dict(router=nn.Linear(2, 3), head=nn.Linear(6, 3))).double()
        scores = net.router(x.view(12, 2))
        own = (net.head(scores.view(6, 6)) - y).square().mean(1)
        loss = own.mean() + scores.softmax(1).mean(0).square().sum()
    """)
    answer = gradtrace("split train.py --by sample --json").json
    assert_matches(answer, plain["own"] / 6, plain["loss"], list(plain["net"].parameters()))
    assert answer["parts"][-1]["label"] == "(the rest)"


PROGRAMS = {
    "an output that is made of another, as in a VAE": """
        net = nn.ModuleDict(dict(encode=net, decode=nn.Linear(3, 4).double()))
        mu = net.encode(x)
        recon = net.decode(mu + y)
        own = (recon - x).square().sum(1) + mu.square().sum(1)
        loss = own.mean()
    """,
    "a parameter after the model, as in PPO": """
        net.log_std = nn.Parameter(torch.zeros(3, **double))
        ratio = torch.distributions.Normal(net(x), net.log_std.exp()).log_prob(y).sum(-1).exp()
        own = -torch.min(ratio * x[:, 0], ratio.clamp(0.01, 0.03) * x[:, 0])
        loss = own.mean()
    """,
    "derivatives in the loss, as in a PINN": """
        net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()
        u = net(x.requires_grad_())
        slope = torch.autograd.grad(u.sum(), x, create_graph=True)[0]
        curve = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0]
        own = (slope[:, 1] + u[:, 0] * curve[:, 0]).square()
        loss = own.mean()
    """,
    "no module": """
        net = nn.ParameterList([torch.randn(4, 6, **double), torch.randn(3, 6, **double)])
        own = F.cross_entropy((x @ net[0]).tanh() @ net[1].T, labels, reduction="none")
        loss = own.mean()
    """,
    "the sequence first": """
        net = nn.ModuleDict(dict(rnn=nn.GRU(4, 5), head=nn.Linear(5, 3))).double()
        out = net.head(net.rnn(torch.randn(2, 6, 4, **double))[0])
        own = (out - y).square().mean((0, 2))
        loss = own.mean()
    """,
    "an LSTM's last state": """
        net, series = nn.LSTM(4, 3, 2, batch_first=True).double(), torch.randn(6, 5, 4, **double)
        own = (net(series)[1][0][-1] - y).square().mean(1)
        loss = own.mean()
    """,
    "a call for each sample": """
        net = nn.Linear(4, 5).double()
        own = torch.stack([net(row) for row in x]).square().mean(1)
        loss = own.mean()
    """,
    "a table of positions beside the batch": """
        net = nn.ModuleDict(dict(embed=nn.Linear(4, 3), place=nn.Embedding(5, 3))).double()
        own = (net.embed(x)[:, None] + net.place(torch.arange(5))).square().mean((1, 2))
        loss = own.mean()
    """,
    "a call for each time step": """
        net, h, own = nn.GRUCell(4, 3).double(), torch.zeros(6, 3, **double), 0
        for step in range(3):
            h = net(x + step, h)
            own = own + (h - y).square().sum(1)
        loss = own.mean()
    """,
}


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_batch_is_found(gradtrace, script, kind):
    plain = script(PROGRAMS[kind])
    answer = gradtrace("split train.py --by sample --norms --json").json
    assert sorted(column(answer, "label")) == [f"sample {n}" for n in range(6)]
    assert_matches(answer, plain["own"] / 6, plain["loss"], list(plain["net"].parameters()))
    assert own_losses(answer) == pytest.approx(plain["own"].tolist())


def test_batches_of_different_sizes_are_kept_apart(gradtrace, script):
    plain = script("inner, edge = net(x), net(x[:4] + 1)\nloss = inner.square().mean() + 3 * edge.abs().mean()")
    answer, tensors = gradtrace("split train.py --by sample --json").json, list(plain["net"].parameters())
    assert_matches(answer, plain["inner"].square().mean(1) / 6, plain["loss"], tensors, "inner")
    assert_matches(answer, 3 * plain["edge"].abs().mean(1) / 4, plain["loss"], tensors, "edge")
    assert own_losses(answer, "edge") == pytest.approx((3 * plain["edge"].abs().mean(1)).tolist())


def test_of_an_index_and_an_edit(gradtrace, script):
    plain = script("out = net(x)\nown = (out - y).square().sum(1)\nloss = own.mean()")
    answer = gradtrace("split train.py --by sample --of '0.weight[2]' --edit '2 via 3: scale 2' --json").json
    rows = [torch.autograd.grad(own / 6, plain["net"][0].weight, retain_graph=True)[0][2] for own in plain["own"]]
    assert answer["total"]["values"] == pytest.approx((2 * sum(rows)).tolist())
    expected = [float(row @ sum(rows) / sum(rows).square().sum()) for row in rows]
    assert [part["share"] for part in in_order(answer)] == pytest.approx(expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_a_scaler_in_the_api(reentrant):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(3, 3).double(), torch.nn.Linear(3, 3).double()
    x, parameters = torch.randn(5, 3).double(), [*first.parameters(), *second.parameters()]
    with gt.trace(first, second) as t:
        out = checkpoint(second, first(x).tanh(), use_reentrant=reentrant)
        torch.amp.GradScaler("cpu").scale(out.square().mean() / 2).backward()
    own = second(first(x).tanh()).square().mean(1)
    for answer in (t.split("sample", norms=True).to_dict(), t.split("sample", at=out, axis=0).to_dict()):
        assert_matches(answer, own / 10, own.mean() / 2, parameters)
        assert own_losses(answer) == pytest.approx(own.tolist())


def test_a_root_that_is_no_scalar(gradtrace, script):
    plain = script("out = net(x)\nloss = out.square().sum()")
    answer = gradtrace("split train.py --by sample --to out --reduce square --json").json
    assert_matches(answer, plain["out"].square().sum(1), plain["loss"], list(plain["net"].parameters()))
    answer = gradtrace("split train.py --by sample --to out --reduce square --of out --json").json
    assert_matches(answer, plain["out"].square().sum(1), plain["loss"], [plain["out"]])


def test_the_sample_that_brings_a_nan_is_named(gradtrace, script):
    script("y[4, 1] = torch.nan\nloss = F.mse_loss(net(x), y)")
    answer = gradtrace("split train.py --by sample --json").json
    assert (answer["parts"][0]["label"], column(answer, "finite")) == ("sample 4", [False] + [True] * 5)
    assert column(answer, "share") == [None] * 6
    assert "not finite for 1 sample: sample 4" in gradtrace("split train.py --by sample").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by sample --axis 2", "--axis 2 is out of range: out has shape (6, 3)"),
        ("--by sample --at loss", "loss has shape ()"),
        ("--by sample --at 'out[9]'", "out has shape (6, 3)"),
        ("--by sample --at spare", "No gradient passes spare"),
        ("--by sample --at x", "Name a later tensor"),
        ("--by sample --at 'out[1:]' --at 2", "the only --at"),
        ("--by sample --to decay", "Name one with --at"),
        ("--by sample --term loss", "--term goes with --by term"),
        ("--axis 0", "--axis goes with --by sample"),
    ],
)
def test_bad_flags_are_explained(gradtrace, script, flags, message):
    script(f"out = net(x)\nspare = out * 2\ndecay = {DECAY}\nloss = F.mse_loss(out, y)")
    result = gradtrace(f"split train.py {flags}")
    assert (result.code, message in " ".join(result.err.split())) == (2, True), result.err


def test_csv_the_shell_and_a_saved_trace(gradtrace, script, monkeypatch):
    script("loss = F.mse_loss(net(x), y)")
    answer = gradtrace("split train.py --by sample --json").json
    rows = list(csv.DictReader(io.StringIO(gradtrace("split train.py --by sample --csv").out)))
    assert [(row["label"], float(row["share"]), float(row["loss"])) for row in rows] == [
        (part["label"], part["share"], part["loss"]) for part in answer["parts"]
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("split --by sample --json\n"))
    assert gradtrace("shell train.py").json["parts"] == answer["parts"]
    gradtrace("record train.py -o run.gtrace")
    result = gradtrace("split run.gtrace --by sample")
    assert (result.code, "gradtrace split train.py --by sample" in result.err) == (2, True)
