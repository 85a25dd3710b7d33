"""Training with no backward call: torch.func computes the gradients, and the script hands them to the optimizer."""

import torch
from cases import case, chosen
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn import functional as F


def error(weights, inputs, labels):
    return F.cross_entropy(functional_call(model, (weights, dict(model.named_buffers())), (inputs,)), labels)


def per_sample(weights, inputs, labels):
    transform = vmap(grad(error), in_dims=(None, 0, 0), randomness="different")
    return transform(weights, inputs.unsqueeze(1), labels.unsqueeze(1))


def averaged(weights, inputs, labels):
    return {name: rows.mean(0) for name, rows in per_sample(weights, inputs, labels).items()}


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def features():
    return torch.randn(8, 6)


@case
def per_sample_mlp():
    return mlp(), features, averaged


@case
def per_sample_convolution():
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)), lambda: torch.randn(8, 1, 6, 6), averaged


@case
def per_sample_transformer():
    layers = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(32, 3)
    return nn.Sequential(*layers), lambda: torch.randint(20, (8, 4)), averaged


@case
def clipped_and_noised():
    def private(weights, inputs, labels):
        gradients = per_sample(weights, inputs, labels)
        norms = torch.cat([rows.flatten(1) for rows in gradients.values()], 1).norm(dim=1)
        scale = (1 / norms).clamp(max=1) / len(norms)
        sums = {name: torch.einsum("b,b...->...", scale, rows) for name, rows in gradients.items()}
        return {name: value + 0.01 * torch.randn_like(value) for name, value in sums.items()}

    return mlp(), features, private


@case
def live_parameters():
    return mlp(), features, lambda weights, inputs, labels: averaged(dict(model.named_parameters()), inputs, labels)


@case
def whole_batch():
    return mlp(), features, grad(error)


@case
def with_value_and_aux():
    def logged_error(weights, inputs, labels):
        value = error(weights, inputs, labels)
        return value, value.detach().exp()

    return mlp(), features, lambda *arguments: grad_and_value(logged_error, has_aux=True)(*arguments)[0]


@case
def by_jacrev():
    return mlp(), features, jacrev(error)


@case
def by_jacfwd():
    return mlp(), features, jacfwd(error)


@case
def by_vjp():
    def pulled_back(weights, inputs, labels):
        value, pull = vjp(lambda point: error(point, inputs, labels), weights)
        return pull(torch.ones_like(value))[0]

    return mlp(), features, pulled_back


@case
def forward_gradient():
    def estimate(weights, inputs, labels):
        direction = {name: torch.randn_like(value) for name, value in weights.items()}
        _, slope = jvp(lambda point: error(point, inputs, labels), (weights,), (direction,))
        return {name: slope * value for name, value in direction.items()}

    return mlp(), features, estimate


model, make_batch, gradients_of = chosen()
watched = next(model.parameters())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(10):
    batch, labels = make_batch(), torch.randint(3, (8,))
    gradients = gradients_of({name: value.detach() for name, value in model.named_parameters()}, batch, labels)
    for name, parameter in model.named_parameters():
        parameter.grad = gradients[name].detach()
    optimizer.step()
loss = F.cross_entropy(model(batch), labels)
torch.save(model.state_dict(), "result.pt")
