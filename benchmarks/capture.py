"""What `gt.trace` costs against its targets, as ratios to a plain forward and backward pass."""

import argparse
import contextlib
from functools import partial

from benchmarks.turns import print_head, print_row, take_turns, verdict

TITLES = {
    "small": "MLP, 6 layers of 256",
    "gpt2": "GPT-2 small, 1 x 128",
    "resnet": "ResNet-50, batch 2",
    "tiny": "10,000 tiny nodes",
}
TARGETS = {"gpt2": (1.03, "floor"), "resnet": (1.10, "plain"), "tiny": (3.5, "plain")}  # each with its base
ROUNDS = {"gpt2": 11, "resnet": 15, "tiny": 11}


def plain(model, batch, around=contextlib.nullcontext):
    with around():
        model(batch).backward()


def gradtrace(model, batch):
    """The trace outlives its block, as it does for a user, and freeing it is timed too."""
    import gradtrace_cli as gt

    with gt.trace(model) as traced:
        model(batch).backward()
    assert traced.saw_backward


def floor(model, batch):
    from benchmarks.floor import backward_measured, forward_seen

    with forward_seen():
        loss = model(batch)
    nodes = backward_measured(loss, keep_graph=True)
    del loss, nodes


def detect_anomaly(model, batch):
    import torch

    plain(model, batch, torch.autograd.detect_anomaly)


def torchviz(model, batch):
    """It shows no gradients. This builds its DOT, and does not lay it out."""
    from torchviz import make_dot

    loss = model(batch)
    make_dot(loss, dict(model.named_parameters()))
    loss.backward()


def torchlens(model, batch):
    from torchlens import options, trace

    log = trace(model, batch, capture=options.CaptureOptions(save_grads=True, backward_ready=True))
    log.log_backward(log[log.output_layers[0]].out)


TOOLS = {tool.__name__: tool for tool in (plain, gradtrace, floor, detect_anomaly, torchviz, torchlens)}


def prepare(workload, tool, device):
    from benchmarks.workloads import build

    model, batch = build(workload, device)
    return model, partial(TOOLS[tool], model, batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS)
    options = parser.parse_args()
    print_head(
        "Capture",
        "Plain",
        "gradtrace",
        "Middle half",
        "Target",
        "Of the floor",
        "Floor",
        "`detect_anomaly`",
        "Peak memory",
    )
    for workload in options.only:
        # On the large models, the tools benchmark has detect_anomaly.
        tools = ["plain", "gradtrace", "floor", *(["detect_anomaly"] if workload == "tiny" else [])]
        found = take_turns("benchmarks.capture", workload, tools, options.rounds or ROUNDS[workload], options.device)
        base, ours = found["plain"], found["gradtrace"]
        if ours.failure:
            raise SystemExit(f"gradtrace on {TITLES[workload]}: {ours.failure}")
        target, against = TARGETS[workload]
        print_row(
            TITLES[workload],
            base.absolute_cell(),
            f"**{ours.time_cell(base)}**",
            ours.spread_cell(base),
            verdict(ours.ratio(found[against]), target, f"x of {against}"),
            ours.time_cell(found["floor"]),
            found["floor"].time_cell(base),
            found["detect_anomaly"].time_cell(base) if "detect_anomaly" in found else "",
            ours.memory_cell(base),
        )


if __name__ == "__main__":
    main()
