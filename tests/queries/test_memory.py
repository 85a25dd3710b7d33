"""`memory`, against what saved_tensors_hooks sees in a plain run."""

import csv
import gc
import io
import runpy
import textwrap
import weakref
from pathlib import Path

import pytest
import torch
from programs import random_program
from torch import nn

import gradtrace_cli as gt

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
net = nn.ModuleDict(dict(first=nn.Linear(8, 32), block=nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))))
x = torch.randn(10, 8)
"""
X, HIDDEN, INNER, OUT = (10 * width * 4 for width in (8, 32, 64, 4))

MODELS = {
    "a convolution with in-place ReLU": """
        net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout())
        loss = F.cross_entropy(net(torch.randn(3, 1, 8, 8)).flatten(1), torch.tensor([0, 1, 2]))
    """,
    "a transformer with frozen embeddings": """
        net = nn.Sequential(nn.Embedding(9, 8).requires_grad_(False), nn.TransformerEncoderLayer(8, 2, 16))
        loss = (net(torch.randint(9, (5, 3))) * 2.5 / 3).square().mean()
    """,
    "an LSTM": "net = nn.LSTM(8, 6, 2)\nloss = net(x)[0].sum()",
    "autocast": "with torch.autocast('cpu'):\n    loss = net.block(net.first(x)).square().mean()",
    "a gradient penalty": """
        slope = torch.autograd.grad(net.block(net.first(x.requires_grad_())).sum(), x, create_graph=True)[0]
        loss = slope.norm()
    """,
    "indices": "loss = net.first(x)[[1, 2], [0, 3]].exp().sum() * torch.tensor(2.0).double()",
    "a checkpoint": "loss = checkpoint(net.block, net.first(x), use_reentrant=False).square().sum()",
    "a reentrant checkpoint": "loss = checkpoint(net.block, net.first(x), use_reentrant=True).square().sum()",
    "nested checkpoints": """
        inner = lambda h: checkpoint(net.block, h.sin(), use_reentrant=False)
        loss = checkpoint(inner, net.first(x), use_reentrant=False).square().sum()
    """,
}


def bytes_that_hooks_see(path):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    Path("forward.py").write_text(Path(path).read_text().removesuffix("loss.backward()\n"))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        variables = runpy.run_path("forward.py")
    parameters = {parameter.untyped_storage().data_ptr() for parameter in variables["net"].parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)


@pytest.fixture
def memory(gradtrace, write):
    def memory(ending, flags=""):
        write(f"{PRELUDE}{textwrap.dedent(ending).strip()}\nloss.backward()\n")
        return gradtrace(f"memory train.py --json {flags}").json

    return memory


def rows(answer, *keys):
    return [tuple(row[key] for key in keys) for row in answer["rows"]]


@pytest.mark.parametrize("model", MODELS)
def test_the_total_is_what_hooks_see(memory, model):
    by_line, by_module = memory(MODELS[model]), memory(MODELS[model], "--by module")
    expected = bytes_that_hooks_see("train.py")
    for answer in (by_line, by_module):
        assert answer["total_bytes"] == sum(row["bytes"] for row in answer["rows"]) == expected


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(gradtrace, write, seed):
    path = write(random_program(seed).source)
    assert gradtrace("memory train.py --json").json["total_bytes"] == bytes_that_hooks_see(path)


def test_a_storage_counts_once_at_the_line_that_made_it_under_its_name(memory):
    answer = memory("""
        hidden = net.first(x)
        hidden.relu_()
        half = hidden[:5].view(-1)
        mask = torch.rand(160)
        loss = (half * half * mask[:1]).sum() + hidden.sin().sum()
    """)
    assert rows(answer, "name", "line", "bytes") == [("hidden", 9, HIDDEN), ("mask", 12, 640), ("x", 8, X)]


def test_by_module_and_depth(memory):
    ending = "loss = net.block(net.first(x)).square().sum()"
    expected = [("block.1", INNER), ("first", HIDDEN), (None, X), ("block.2", OUT)]
    assert rows(memory(ending, "--by module"), "module", "bytes") == expected
    assert rows(memory(ending, "--by module --depth 1"), "module", "bytes") == [("block", INNER + OUT), *expected[1:3]]


def test_a_checkpoint_shows_its_input_and_what_it_spares_and_is_not_run_again(gradtrace, memory):
    answer = memory("""
        net.block.register_forward_pre_hook(lambda *_: print("the block ran"))
        hidden = net.first(x)
        loss = checkpoint(net.block, hidden, use_reentrant=False).sum()
    """)
    expected = [("hidden", "checkpoint input", HIDDEN, 0), ("x", "held", X, 0), ("block.1", "recomputed", 0, INNER)]
    assert rows(answer, "name", "state", "bytes", "spared_bytes") == expected
    result = gradtrace("memory train.py")
    assert (result.err.count("the block ran"), "Checkpointing avoids keeping 2.6 kB" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("hooks", "state", "held"),
    [
        ("save_on_cpu()", "offloaded", INNER),  # it is on the CPU already
        ("saved_tensors_hooks(lambda t: t.tolist(), torch.tensor)", "offloaded", 0),
        ("saved_tensors_hooks(lambda t: (t.dtype, t.detach().half()), lambda p: p[1].to(p[0]))", "packed", INNER // 2),
        ("saved_tensors_hooks(lambda t: t.detach(), lambda t: t)", "held", INNER),
    ],
)
def test_what_hooks_pack_is_shown_as_such(memory, hooks, state, held):
    answer = memory(f"""
        inner = net.block[0](net.first(x))
        with torch.autograd.graph.{hooks}:
            squashed = inner.tanh()
        loss = squashed.sum()
    """)
    assert ("squashed", state, held, INNER - held) in rows(answer, "name", "state", "bytes", "spared_bytes")
    assert answer["total_bytes"] == X + HIDDEN + held


def test_a_sparse_tensor_and_what_a_function_sets_on_its_context(memory):
    answer = memory("""
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a):
                ctx.twice = 2 * a.detach()
                return a * a

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.twice

        loss = Square.apply(torch.sparse.mm(torch.eye(10).to_sparse(), net.first(x))).sum()
    """)
    assert answer["total_bytes"] == X + HIDDEN + 10 * (2 * 8 + 4)


def test_csv_a_saved_trace_and_a_bad_flag(gradtrace, memory):
    total = memory("loss = net.first(x).exp().sum()")["total_bytes"]
    assert (
        sum(int(row["bytes"]) for row in csv.DictReader(io.StringIO(gradtrace("memory train.py --csv").out))) == total
    )
    gradtrace("record train.py -o run.gtrace")
    assert "gradtrace memory train.py" in gradtrace("memory run.gtrace").err
    assert "--by module" in gradtrace("memory train.py --depth 1").err


def test_the_api_answers_and_keeps_no_storage_alive():
    layer = nn.Linear(4, 4)
    with gt.trace(layer) as t:
        dropped = weakref.ref(layer(torch.ones(3, 4)).tanh().untyped_storage())
        loss = layer(torch.ones(5, 4)).tanh().sum()
        loss.backward()
    gc.collect()
    assert (t.memory().total_bytes, dropped()) == (2 * 5 * 4 * 4, None)
