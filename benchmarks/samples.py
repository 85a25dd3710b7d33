"""What every sample's share of the gradient costs, as a ratio to a plain forward and backward pass.

gradtrace's time is that of the whole command, less importing torch and building the model. torch.func and Opacus get
the same shares from each sample's own gradient. Every task's shares are checked against a pass for one sample.
"""

import argparse
import functools
import json

from benchmarks.accounting import run_command
from benchmarks.turns import print_head, print_row, take_turns, verdict

TARGET = 2.5
WORKLOADS = ["mlp:16", "mlp:128", "mlp:1024", "batchnorm:8", "batchnorm:64", "gpt2:2", "gpt2:8"]
NAMES = {"mlp": "MLP, 4 x 1,024", "batchnorm": "CNN with BatchNorm", "gpt2": "GPT-2 small, 64 tokens"}
SCRIPT = """\
from benchmarks.samples import build, loss_of

model, x, y = build({workload!r})
loss = loss_of(model(x), y)
loss.backward()
"""


@functools.cache
def build(workload):
    import torch
    from torch import nn

    from benchmarks.workloads import WithLoss, pretrained

    torch.manual_seed(0)
    kind, size = workload.split(":")[0], int(workload.split(":")[1])
    if kind == "gpt2":
        ids, positions = torch.randint(50257, (size, 65)), torch.arange(64)
        gpt2 = pretrained("AutoModelForCausalLM", "openai-community/gpt2")
        # Opacus records only in training mode, and needs a row of positions for each sample.
        for module in gpt2.train().modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        model = WithLoss(gpt2, lambda m, x: m(x, position_ids=positions.expand_as(x), use_cache=False).logits)
        return model, ids[:, :-1], ids[:, 1:]
    if kind == "mlp":
        layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())]
        return nn.Sequential(*layers, nn.Linear(1024, 10)), torch.randn(size, 1024), torch.randint(10, (size,))
    layers = [layer for n in (3, 64, 64, 64) for layer in (nn.Conv2d(n, 64, 3), nn.BatchNorm2d(64), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model, torch.randn(size, 3, 32, 32), torch.randint(10, (size,))


def loss_of(logits, y):
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits.flatten(0, -2), y.flatten())


def shares_from(gradients):
    """Each has a row for each sample."""
    products = sum(rows.flatten(1) @ rows.flatten(1).sum(0) for rows in gradients)
    return (products / products.sum()).tolist()


def by_gradtrace(workload):
    said = run_command("split --by sample --json", SCRIPT.format(workload=workload))
    parts = json.loads(next(line for line in said.splitlines() if line.startswith("{")))["parts"]
    return [part["share"] for part in sorted(parts, key=lambda part: part["index"])]


def by_torch_func(model, x, y):
    from torch.func import functional_call, grad, vmap

    def own_loss(parameters, one_x, one_y):
        return loss_of(functional_call(model, parameters, (one_x[None],)), one_y[None])

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return shares_from(vmap(grad(own_loss), in_dims=(None, 0, 0))(parameters, x, y).values())


def by_opacus(wrapped, x, y):
    module = wrapped()
    module.zero_grad(set_to_none=True)
    loss_of(module(x), y).backward()
    return shares_from(parameter.grad_sample for parameter in module.parameters())


def first_share(model, x, y):
    import torch

    logits, parameters = model(x), list(model.parameters())
    own = torch.autograd.grad(loss_of(logits[:1], y[:1]) / len(x), parameters, retain_graph=True)
    total = torch.autograd.grad(loss_of(logits, y), parameters)
    return float(sum((g * t).sum() for g, t in zip(own, total, strict=True)) / sum(t.square().sum() for t in total))


def prepare(workload, task, device):
    model, x, y = build(workload)
    if task == "plain":
        return model, lambda: loss_of(model(x), y).backward()
    if task == "Opacus":
        from opacus import GradSampleModule

        find = functools.partial(by_opacus, functools.cache(lambda: GradSampleModule(model)), x, y)
    else:
        find = functools.partial(by_gradtrace, workload) if task == "gradtrace" else lambda: by_torch_func(model, x, y)
    expected = first_share(model, x, y)

    def perform():
        if abs(find()[0] - expected) > 1e-3 * abs(expected):
            raise ValueError("wrong share")

    return model, perform


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="KIND:BATCH", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave out torch.func and Opacus")
    options = parser.parse_args()
    others = [] if options.alone else ["torch.func", "Opacus"]
    print_head("Model", "Batch", "gradtrace: time, memory", "Middle half", "Target", *others)
    for workload in options.workloads or WORKLOADS:
        found = take_turns("benchmarks.samples", workload, ["plain", "gradtrace", *others], options.rounds)
        base, (kind, size) = found.pop("plain"), workload.split(":")
        own, *cells = [t.failure or f"{t.time_cell(base)}, {t.memory_cell(base)}" for t in found.values()]
        ours = found["gradtrace"]
        judged = ["", ""] if ours.failure else [ours.spread_cell(base), verdict(ours.ratio(base), TARGET)]
        print_row(NAMES[kind], size, f"**{own}**", *judged, *cells)


if __name__ == "__main__":
    main()
