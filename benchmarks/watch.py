"""What `watch` costs, as a ratio to the same training steps unwatched, beside a hand-written TensorBoard loop."""

import atexit
import itertools
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.turns import print_head, print_row, take_turns, verdict

TASKS = ["plain", "watch", "floor", "tensorboard"]
# Steps in one turn, steps before the first, rounds, and the target.
WORKLOADS = {
    "GPT-2, 1 x 128": (2, 2, 9, 1.03),
    "Four blocks of width 128, 16 x 64": (10, 2, 25, 1.05),
    "MLP, first 500 steps": (20, 2, 21, 1.25),
    "MLP, later steps": (500, 600, 15, 1.25),
}


def build(workload):
    import torch
    from torch import nn

    from benchmarks import workloads

    torch.manual_seed(0)
    if workload.startswith("GPT-2"):
        model = workloads.pretrained("AutoModelForCausalLM", "openai-community/gpt2").train()
        ids = torch.randint(50257, (1, 128))
        return model, lambda: model(ids, labels=ids, use_cache=False).loss
    if workload.startswith("Four"):
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True, norm_first=True) for _ in range(4)]
        model, ids = nn.Sequential(nn.Embedding(256, 128), *blocks, nn.Linear(128, 256)), torch.randint(256, (16, 64))
        return model, lambda: nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1).flatten())
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    x, y = torch.randn(64, 32), torch.randint(10, (64,))
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def prepare(workload, task, device):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    import gradtrace_cli as gt

    model, loss_of = build(workload)
    optimizer, numbers, stack = torch.optim.AdamW(model.parameters(), 1e-4), itertools.count(1), ExitStack()
    atexit.register(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    writer = SummaryWriter(folder) if task == "tensorboard" else None
    if task == "watch":
        stack.enter_context(gt.watch(model, optimizer, output=f"{folder}/run.gtrace"))

    def train(steps):
        for number in itertools.islice(numbers, steps):
            optimizer.zero_grad()
            loss = loss_of()
            loss.backward()
            before = [parameter.detach().clone() for parameter in model.parameters()] if writer else []
            if task == "floor":
                read_gradient(model, loss)
            optimizer.step()
            if writer:
                log_by_hand(writer, model, before, loss, number)

    steps, warm_up, *_ = WORKLOADS[workload]
    train(warm_up)
    return model, lambda: train(steps)


def read_gradient(model, loss):
    """The least that any logger must do at each step: no weights, no updates, no alerts and no file."""
    import torch

    gradients = [parameter.grad for parameter in model.parameters()]
    return loss.item(), [norm.item() for norm in torch._foreach_norm(gradients)]


def log_by_hand(writer, model, before, loss, number):
    writer.add_scalar("loss", loss.item(), number)
    for (name, parameter), old in zip(model.named_parameters(), before, strict=True):
        weight = old.norm()
        writer.add_scalar(f"grad/{name}", parameter.grad.norm(), number)
        writer.add_scalar(f"weight/{name}", weight, number)
        writer.add_scalar(f"update/{name}", (parameter.detach() - old).norm() / weight, number)
    writer.flush()


def main():
    print_head("Work, with AdamW", "Plain step", "`watch`", "Middle half", "Target", "Floor", "TensorBoard loop")
    memory = ""
    for workload, (steps, _, rounds, target) in WORKLOADS.items():
        if not workload.startswith(sys.argv[1] if sys.argv[1:] else ""):
            continue
        plain, watch, floor, by_hand = take_turns("benchmarks.watch", workload, TASKS, rounds, seconds=120).values()
        cells = watch.time_cell(plain), watch.spread_cell(plain), verdict(watch.ratio(plain), target)
        others = floor.time_cell(plain), by_hand.time_cell(plain)
        print_row(workload, f"{1e3 * min(plain.seconds) / steps:,.1f} ms", *cells, *others)
        if workload.startswith("GPT-2"):
            memory = (
                f"\nPeak memory on GPT-2: `watch` {watch.memory_cell(plain)} "
                f"(target {verdict(watch.peak / plain.peak, 1.02)}), the loop {by_hand.memory_cell(plain)}."
            )
    print(memory)


if __name__ == "__main__":
    main()
