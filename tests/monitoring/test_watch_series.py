"""Every series of `watch`, against what the script works out for itself."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import gradtrace_cli as gt
from gradtrace_cli.numerics.gauge import Gauge
from gradtrace_cli.targets.script import seed_generators

# A loop calls `arrived` when the gradient is complete, `stepping` just before the step, and `stepped` after it.
PRELUDE = """
import json, torch
import torch.nn.functional as F
from torch import nn

def norm(*tensors):
    return sum(t.detach().double().square().sum().item() for t in tensors if t is not None) ** 0.5

rows = []
def arrived(loss, named=None, scale=1.0):
    global now, before
    now = list(named or model.named_parameters())
    grads = {name: norm(p.grad) / scale for name, p in now}
    rows.append({"loss": float(loss), "grad_norm": norm(*(p.grad for _, p in now)) / scale, "grads": grads})
    rows[-1]["weights"] = {name: norm(p) for name, p in now}
    before = {name: p.detach().clone() for name, p in now}

def stepping(optimizer):
    rows[-1]["lr"] = float(optimizer.param_groups[0]["lr"])
    rows[-1]["clip"] = norm(*(p.grad for _, p in now)) / rows[-1]["grad_norm"]

def stepped():
    rows[-1]["updates"] = {name: norm(p - before[name]) / norm(before[name]) for name, p in now}
    with open("own.json", "w") as file:
        json.dump(rows, file)
    torch.save([model.state_dict(), torch.get_rng_state()], "state.pt")

def batch_loss():
    x = torch.randn(16, 6)
    return F.mse_loss(model(x), 3 * x[:, :2].sin())

model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 2))
model[0].bias = None
nn.init.normal_(model[1].bias)
"""

PLAIN = """
optimizer = OPTIMIZER
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
for _ in range(6):
    optimizer.zero_grad()
    loss = batch_loss()
    loss.backward()
    arrived(loss.item())
    CLIP
    stepping(optimizer); optimizer.step(); stepped()
    schedule.step()
"""


def plain(optimizer="torch.optim.AdamW(model.parameters(), 0.05)", clip="pass"):
    return PLAIN.replace("OPTIMIZER", optimizer).replace("CLIP", clip)


SUBCLASS = """
class Mine(torch.optim.SGD):
    def step(self):
        return super().step()
torch.optim.SGD(model.parameters(), 0.1)  # now the parent's step runs hooks too
"""
SCALED = """
optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=FUSED)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
for _ in range(6):
    optimizer.zero_grad()
    loss = batch_loss()
    scaler.scale(loss).backward()
    arrived(loss.item(), scale=scaler.get_scale())
    CLIP
    scaler.step(optimizer); scaler.update(); stepped()
"""
UNSCALE = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 0.5); stepping(optimizer)"

LOOPS = {
    "plain": plain(),
    "clipped by norm": plain(clip="nn.utils.clip_grad_norm_(model.parameters(), 0.5)"),
    "clipped by value": plain(clip="nn.utils.clip_grad_value_(model.parameters(), 0.05)"),
    "clipped through data": plain(clip="for p in model.parameters(): p.grad.data.clamp_(-0.05, 0.05)"),
    "fused": plain("torch.optim.AdamW(model.parameters(), 0.05, fused=True)"),
    "a rate that is a tensor": plain("torch.optim.Adam(model.parameters(), torch.tensor(0.05), foreach=False)"),
    "a subclass": SUBCLASS + plain("Mine(model.parameters(), 0.1)"),
    "scaled": SCALED.replace("FUSED", "False").replace("CLIP", "pass"),
    "scaled and fused": SCALED.replace("FUSED", "True").replace("CLIP", "pass"),
    "scaled and clipped": SCALED.replace("FUSED", "False").replace("CLIP", UNSCALE),
    "accumulated": """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(6):
    losses = [batch_loss() / 3 for _ in range(3)]
    for loss in losses:
        loss.backward()
    arrived(sum(losses).item())
    stepping(optimizer); optimizer.step(); stepped()
    optimizer.zero_grad(set_to_none=False)
""",
    "two optimizers on one loss": """
parts = [(torch.optim.SGD(model[0].parameters(), 0.1), "0"), (torch.optim.Adam(model[4].parameters(), 0.01), "4")]
for _ in range(3):
    model.zero_grad()
    loss = batch_loss()
    loss.backward()
    for optimizer, path in parts:
        arrived(loss.item(), model.get_submodule(path).named_parameters(path))
        stepping(optimizer); optimizer.step(); stepped()
""",
    "by hand": """
for _ in range(6):
    model.zero_grad()
    loss = batch_loss()
    loss.backward()
    arrived(loss.item())
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
    stepped()
""",
    "by hand, accumulated, through data": """
for _ in range(6):
    model.zero_grad()
    total = 0
    for _ in range(2):
        loss = batch_loss()
        loss.backward()
        total += loss.item()
    arrived(total)
    for p in model.parameters():
        p.data.add_(p.grad, alpha=-0.1)
    stepped()
""",
    "gradients put there by the script": """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(6):
    loss = batch_loss()
    for p, grad in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
        p.grad = grad
    arrived(loss.item())
    stepping(optimizer); optimizer.step(); stepped()
""",
    "a closure that runs many times": """
optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
for step in range(6):
    def closure():
        optimizer.zero_grad()
        loss = batch_loss()
        loss.backward()
        if len(rows) == step:
            arrived(loss.item())
        return loss
    optimizer.step(closure); stepped()
""",
    "Lightning": """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.total = model, 0
    def training_step(self, batch):
        loss = batch_loss()
        self.total += loss.item() / 2
        return loss
    def on_before_optimizer_step(self, optimizer):
        arrived(self.total, self.named_parameters())
        self.total = 0
    def optimizer_step(self, *args):
        super().optimizer_step(*args); stepped()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
def train():
    task = Task()
    lightning.Trainer(
        max_steps=6, accumulate_grad_batches=2, gradient_clip_val=0.5, accelerator="cpu", barebones=True
    ).fit(task, torch.utils.data.DataLoader(range(100)))
train()
""",
}


def assert_agrees(answer, rows):
    history = answer["history"]
    assert answer["steps"] == len(rows) == 6
    assert history["step"] == [1, 2, 3, 4, 5, 6]
    for at, row in enumerate(rows):
        for series in {"loss", "lr", "grad_norm", "clip"} & row.keys():
            assert history[series][at] == pytest.approx(row[series], rel=1e-5), (at, series)
        for ours, theirs in [("grad_norm", "grads"), ("weight_norm", "weights"), ("update_ratio", "updates")]:
            kept = {name: series[ours][at] for name, series in history["parameters"].items()}
            assert {name: value for name, value in kept.items() if value is not None} == pytest.approx(
                row[theirs], rel=1e-5
            ), (at, ours)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loop", LOOPS)
def test_the_series_are_the_scripts_own_and_no_bit_changes(loop, write, gradtrace):
    script = write(PRELUDE + LOOPS[loop])
    seed_generators(0)
    runpy.run_path(str(script), run_name="__main__")
    rows, alone = json.loads(Path("own.json").read_text()), torch.load("state.pt")
    Path("state.pt").unlink()
    result = gradtrace("watch train.py --seed 0 --json")
    assert result.code == 0, result.err
    torch.testing.assert_close(torch.load("state.pt"), alone, rtol=0, atol=0)
    assert_agrees(result.json, rows)


def test_trainers_own_log(write, gradtrace):
    write("""
        import json, torch, transformers as tf
        model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (64, 8))]
        settings = tf.TrainingArguments(
            "out", max_steps=4, gradient_accumulation_steps=2, logging_steps=1, save_strategy="no", use_cpu=True,
            report_to=[], max_grad_norm=0.1, learning_rate=0.01,
        )
        trainer = tf.Trainer(model, settings, train_dataset=data)
        trainer.train()
        with open("own.json", "w") as file:
            json.dump(trainer.state.log_history[:4], file)
    """)
    history = gradtrace("watch train.py --seed 0 --json").json["history"]
    rows = json.loads(Path("own.json").read_text())
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")]:
        assert history[ours] == pytest.approx([row[theirs] for row in rows], rel=1e-4)
    assert history["clip"] == pytest.approx([0.1 / row["grad_norm"] for row in rows], rel=1e-4)
    assert "transformer.h.0.mlp.c_fc.weight" in history["parameters"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_gradscaler_skips_is_counted_and_no_alert(fused, write, gradtrace):
    loop = SCALED.replace("FUSED", str(fused)).replace("CLIP", "pass").replace("256.0", "2.0**127")
    write(
        PRELUDE + loop.replace("batch_loss()", "batch_loss() * 5").replace("growth_interval=2", "backoff_factor=0.01")
    )
    result = gradtrace("watch train.py --seed 0 --json")
    skipped = [not any(row["updates"].values()) for row in json.loads(Path("own.json").read_text())]
    assert skipped[0]
    assert not skipped[-1]
    assert result.json["history"]["skipped"] == skipped
    assert result.json["alerts"] == []
    assert f"GradScaler skipped {sum(skipped)} of them" in gradtrace("watch train.py --seed 0").out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_parameters_update_is_estimated_and_said_to_be(dtype, write, gradtrace):
    model = f"model = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300), nn.Linear(300, 2)).to(torch.{dtype})"
    write(PRELUDE.replace("randn(16, 6)", f"randn(16, 6, dtype=torch.{dtype})") + model + plain())
    result = gradtrace("watch train.py --seed 0 --json")
    rows, series = json.loads(Path("own.json").read_text()), result.json["history"]["parameters"]["1.weight"]
    assert series["grad_norm"] == pytest.approx([row["grads"]["1.weight"] for row in rows], rel=1e-5)
    assert series["update_ratio"] == pytest.approx([row["updates"]["1.weight"] for row in rows], rel=0.05)
    assert "estimated" in result.err


@pytest.mark.parametrize("activation", ["self.relu(h)", "F.relu(h)", "h.relu_()"])
def test_activations_and_dead_units(activation, write, gradtrace):
    write(f"""
        import json, torch
        import torch.nn.functional as F
        from torch import nn
        own = []
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc, self.relu, self.head = nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 1)
                self.fc.bias.data[:3] = -100
            def forward(self, x):
                h = self.fc(x)
                own.append([h.square().mean().sqrt().item(), (h <= 0).all(0).float().mean().item()])
                return self.head({activation})
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            (model(torch.randn(64, 4)) - 1).square().mean().backward()
            optimizer.step()
        with open("own.json", "w") as file:
            json.dump(own, file)
    """)
    found = gradtrace("watch train.py --seed 0 --json").json["activations"]
    assert len(found["step"]) == 2
    rms, dead = zip(*(json.loads(Path("own.json").read_text())[step - 1] for step in found["step"]), strict=True)
    assert min(dead) >= 0.3
    assert found["modules"]["fc"]["rms"] == pytest.approx(rms, rel=1e-5)
    assert found["modules"]["relu" if "self" in activation else "fc"]["dead"] == pytest.approx(dead)


def test_compiled_code_stays_compiled(write, gradtrace):
    compiling = """
graphs, runs = [], []
def backend(graph, _):
    graphs.append(graph)
    return lambda *inputs: runs.append(1) or graph(*inputs)
batch_loss = torch.compile(batch_loss, backend=backend, fullgraph=True)
"""
    write(PRELUDE + compiling + plain() + "assert (len(graphs), len(runs)) == (1, 6)")
    try:
        result = gradtrace("watch train.py --seed 0 --json")
    finally:
        torch.compiler.reset()
    assert result.code == 0, result.err
    assert_agrees(result.json, json.loads(Path("own.json").read_text()))
    assert "Activations were not sampled" in result.err


def clamp_through_data(model):
    model.weight.grad.data.clamp_(-1, 1)


def straight_on(loss, model, optimizer, step):
    loss.backward()
    optimizer.step()


def with_a_call_between(loss, model, optimizer, step):
    loss.backward()
    clamp_through_data(model)
    optimizer.step()


def with_a_branch_between(loss, model, optimizer, step):
    if step % 2:
        loss.backward()
        clamp_through_data(model)
    else:
        loss.backward()
    optimizer.step()


def with_a_backward_of_its_own(loss, model, optimizer, step):
    def backward():
        loss.backward()
        clamp_through_data(model)

    backward()
    optimizer.step()


def with_another_models_backward_between(loss, model, optimizer, step):
    loss.backward()
    clamp_through_data(model)
    torch.ones((), requires_grad=True).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("finish", "clips"),
    [
        (straight_on, [1, 1, 1, 1]),
        (with_a_call_between, [0.25] * 4),
        (with_a_branch_between, [1, 0.25, 1, 0.25]),
        (with_a_backward_of_its_own, [0.25] * 4),
        (with_another_models_backward_between, [0.25] * 4),
    ],
)
def test_gradients_are_read_again_only_if_something_ran_before_the_step(finish, clips, monkeypatch):
    model, reads, norms = torch.nn.Linear(3, 1, bias=False), [], Gauge.norms
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which wraps the step

    def counting(gauge, tensors):
        reads.append(tensors[0] is model.weight.grad)
        return norms(gauge, tensors)

    monkeypatch.setattr(Gauge, "norms", counting)
    with gt.watch(model, optimizer) as run:
        for step in range(4):
            reads.clear()
            optimizer.zero_grad()
            finish(4 * model.weight.sum(), model, optimizer, step)
    assert run.history["clip"] == pytest.approx(clips)
    assert sum(reads) == (1 if finish is straight_on else 2)  # in the last step
