"""Real training code, unmodified, against the same code run without gradtrace."""

import textwrap

import pytest
import torch
from plain_run import assert_same_bits, line_of, plain_run, saved_gradients

NET = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self, run=lambda block, h: block(h)):
        super().__init__()
        self.stem = nn.Linear(4, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 8))
        self.head = nn.Linear(8, 1)
        self.run = run

    def forward(self, x):
        h = self.stem(x)
        mixed = h + self.run(self.block, h)
        return self.head(mixed)

x, y = torch.randn(6, 4), torch.randn(6, 1)
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    loss = (RUN(x) - y).square().mean()
    loss.backward()
    optimizer.step()
"""
GPT = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=8, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
ids = torch.randint(20, (8, 6))
"""
TRAINER = """
from transformers import Trainer, TrainingArguments

data = [{"input_ids": row, "labels": row} for row in ids]
arguments = TrainingArguments(
    "out", max_steps=3, per_device_train_batch_size=2, report_to=[], use_cpu=True, save_strategy="no", EXTRA
)
Trainer(model, arguments, train_dataset=data).train()
"""


def loop(setup, run="model"):
    return NET + textwrap.dedent(setup) + LOOP.replace("RUN", run)


def checkpointed(reentrant):
    return loop(f"model = Net(lambda block, h: checkpoint(block, h, use_reentrant={reentrant}))")


# Each script, and a tensor whose paths are asked for.
STACKS = {
    "trainer": (GPT + TRAINER.replace("EXTRA", ""), "transformer.wpe.weight"),
    "trainer with checkpoints": (GPT + TRAINER.replace("EXTRA", "gradient_checkpointing=True"), "transformer.wpe"),
    "lightning": (
        NET
        + """
import lightning

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        inputs, targets = batch
        loss = (self.net(inputs) - targets).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        inputs, targets = batch
        self.log("error", (self.net(inputs) - targets).abs().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

model = Task()
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=2)
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(model, loader, loader)
""",
        "inputs",
    ),
    "lora": (
        GPT
        + """
from peft import LoraConfig, get_peft_model

model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
""",
        "ids",
    ),
    "adjoint": (
        loop(
            """
            from torchdiffeq import odeint_adjoint

            class Field(nn.Module):
                def __init__(self, block):
                    super().__init__()
                    self.block = block

                def forward(self, t, h):
                    return self.block(h)

            times = torch.tensor([0.0, 1.0])
            model = Net(lambda block, h: odeint_adjoint(Field(block), h, times, method="rk4")[-1]).eval()
            """
        ),
        "x",
    ),
    "reentrant checkpoint": (checkpointed(True), "x"),
    "checkpoint": (checkpointed(False), "x"),
    "compile": (loop("model = Net()\nfast = torch.compile(model, backend='eager', fullgraph=True)", "fast"), "x"),
    "autocast": (
        NET
        + """
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(3):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
""",
        "x",
    ),
    "gradient penalty": (
        loop(
            """
            model = Net()
            x.requires_grad_()

            def with_penalty(x):
                score = model(x)
                (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
                return score + (slope.norm(dim=1, keepdim=True) - 1) ** 2
            """,
            "with_penalty",
        ),
        "x",
    ),
    "lbfgs": (
        NET
        + """
model = Net().eval()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

def closure():
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    return loss

optimizer.step(closure)
""",
        "x",
    ),
    "workers": (
        NET
        + """
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.utils.data.TensorDataset(x, y)
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True, num_workers=1, multiprocessing_context="fork")
for inputs, targets in loader:
    optimizer.zero_grad()
    loss = (model(inputs) - targets).square().mean()
    loss.backward()
    optimizer.step()
""",
        "inputs",
    ),
    "anomaly mode": (loop("model = Net()\ntorch.autograd.set_detect_anomaly(True)"), "x"),
    "thread": (
        loop(
            """
            from concurrent.futures import ThreadPoolExecutor

            model = Net()

            def elsewhere(x):
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(model, x).result()
            """,
            "elsewhere",
        ),
        "stem",
    ),
    "transformer fast path": (
        loop(
            """
            encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
            padding = torch.tensor([[False, False, True], [False, False, False]])
            with torch.no_grad():
                x = encoder(x.view(2, 3, 4), src_key_padding_mask=padding).reshape(6, 4)
            del encoder
            model = Net()
            """
        ),
        "x",
    ),
}
every_stack = pytest.mark.parametrize("stack", STACKS)


@pytest.fixture(autouse=True)
def anomaly_mode_left_off():
    yield
    torch.autograd.set_detect_anomaly(False)


@every_stack
@pytest.mark.slow
def test_the_second_step_has_the_bits_of_a_plain_run(stack, write, gradtrace):
    script = write(STACKS[stack][0])
    found, result = saved_gradients(gradtrace, "leaves train.py --step 2")
    assert_same_bits(found, plain_run(script, step=2)["model"], 1024 if stack == "autocast" else 1)
    assert stack == "lora" or not result.json["unreached"]


@every_stack
@pytest.mark.slow
def test_paths_add_up_to_the_gradient(stack, write, gradtrace):
    source, name = STACKS[stack]
    write(source)
    found = gradtrace(f"paths train.py --from {name} --top 3 --step 2 --json").json
    parts = [*found["rows"], *filter(None, [found["remainder"]])]
    assert int(found["path_count"]) > 1
    assert found["adjustment"] is None
    assert sum(part["share"] for part in parts) == pytest.approx(1, abs=5e-3 if stack == "autocast" else 1e-4)


@every_stack
@pytest.mark.slow
def test_check_finds_nothing_wrong(stack, write, gradtrace):
    write(STACKS[stack][0])
    result = gradtrace("check train.py --json")
    assert (result.code, result.json["findings"]) == (0, [])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_show_the_paths_inside(reentrant, write, gradtrace):
    write(loop("model = Net()"), "whole.py")
    write(checkpointed(reentrant))
    result = gradtrace("paths train.py --from h --json")
    rows, expected = result.json["rows"], gradtrace("paths whole.py --from h --json").json["rows"]
    assert [row["grad"] for row in rows] == [row["grad"] for row in expected]
    assert "block.1" in {step["module"] for row in rows for step in row["steps"]}
    assert ("Reentrant checkpoints ran as non-reentrant" in result.err) == reentrant


@pytest.mark.slow
def test_the_trainers_batch_and_loss_have_names(write, gradtrace):
    write(STACKS["trainer"][0])
    (embedded,) = gradtrace("grads train.py --of transformer.wte --json").json["tensors"]
    assert gradtrace("paths train.py --from input_ids --to loss --json").json["total"] == embedded["grad"]


def test_anomaly_mode_still_stops_at_a_nan(write, gradtrace):
    write("""
        import torch

        w = torch.zeros(2, requires_grad=True)
        with torch.autograd.detect_anomaly():
            (w.sqrt() * 0).sum().backward()
        w.sum().backward()
    """)
    with pytest.warns(UserWarning) as warned:
        result = gradtrace("leaves train.py --step 2")
    assert result.code == 3
    assert "'SqrtBackward0' returned nan" in result.err
    assert any("(w.sqrt() * 0)" in str(warning.message) for warning in warned)


def test_a_location_is_the_users_line(write, gradtrace):
    script = write(STACKS["trainer"][0])
    (tensor,) = gradtrace("grads train.py --of transformer.h.0.mlp --json").json["tensors"]
    assert (tensor["file"].endswith("train.py"), tensor["line"]) == (True, line_of(script, ".train()"))
    assert "modeling_gpt2.py:" in gradtrace("grads train.py --of transformer.h.0.mlp").out


@pytest.mark.parametrize(
    ("stack", "said"), [("compile", "torch.compile was set to run eagerly"), ("autocast", "multiplied them by 1024")]
)
def test_what_is_altered_is_said(stack, said, write, gradtrace):
    write(STACKS[stack][0])
    result = gradtrace("grads train.py --of mixed --of loss --json")
    assert said in result.err
    assert result.json["tensors"][1]["grad"]["values"] == [1]


def test_several_scaled_terms_are_reported_unscaled(write, gradtrace):
    write("""
        import torch

        w = torch.tensor(2.0, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu")
        first = 3 * w
        second = first**2
        ((scaler.scale(first) + scaler.scale(second)) / 2).backward()
    """)
    assert gradtrace("leaves train.py --json").json["leaves"][0]["grad"]["values"] == [(3 + 36) / 2]


def test_nodes_made_in_another_thread_have_their_lines(write, gradtrace):
    script = write(STACKS["thread"][0])
    (tensor,) = gradtrace("grads train.py --of stem --json").json["tensors"]
    assert (tensor["module"], tensor["line"]) == ("stem", line_of(script, "h = self.stem"))


def test_a_backward_inside_a_custom_function_reaches_its_parameters(write, gradtrace):
    script = write(
        loop(
            """
            class Recompute(torch.autograd.Function):
                @staticmethod
                def forward(ctx, block, h):
                    ctx.block, ctx.h = block, h.detach().requires_grad_()
                    return block(h)

                @staticmethod
                def backward(ctx, gradient):
                    with torch.enable_grad():
                        ctx.block(ctx.h).backward(gradient)
                    return None, ctx.h.grad

            model = Net(Recompute.apply).eval()
            """
        )
    )
    found, result = saved_gradients(gradtrace, "leaves train.py")
    assert_same_bits(found, plain_run(script)["model"])
    assert "runs a backward pass of its own" in result.err
    answer = gradtrace("leaves train.py --json").json
    assert ({leaf["name"] for leaf in answer["leaves"]}, answer["unreached"]) == (set(found), [])
