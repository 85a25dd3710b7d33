"""The models that the benchmarks time. Each is built with its input, and calling it on that gives the loss."""

import torch
from torch import nn


class WithLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch):
        return self.loss(self.model, batch)


def pretrained(kind, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name)


def gpt2():
    model = pretrained("AutoModelForCausalLM", "openai-community/gpt2")
    return WithLoss(model, lambda m, ids: m(ids, labels=ids, use_cache=False).loss), torch.randint(50257, (1, 128))


def resnet():
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50").train()
    return WithLoss(model, lambda m, x: m(x).logits.logsumexp(1).mean()), torch.randn(2, 3, 224, 224)


def unrolled(cell, sequence):
    h = sequence.new_zeros(4, 16)
    for x in sequence:
        h = torch.tanh(cell(h) + x)
    return h.sum()


def tiny_nodes():
    return WithLoss(nn.Linear(16, 16), unrolled), torch.randn(2500, 4, 16)


def small():
    layers = [layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
    return WithLoss(nn.Sequential(*layers), lambda m, x: m(x).square().mean()), torch.randn(128, 256)


def build(name, device):
    torch.manual_seed(0)
    model, batch = {"gpt2": gpt2, "resnet": resnet, "tiny": tiny_nodes, "small": small}[name]()
    return model.to(device), batch.to(device)
