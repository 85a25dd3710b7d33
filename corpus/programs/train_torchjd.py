"""Two tasks on one trunk, whose gradients torchjd aggregates and writes into `.grad`."""

import torch
from cases import case, chosen
from torch import nn
from torch.nn import functional as F
from torchjd import autojac
from torchjd.aggregation import IMTLG, MGDA, PCGrad

trunk = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))
heads = nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])
model = nn.ModuleList([trunk, heads])


def whole_jacobian(losses, aggregator):
    autojac.backward(losses)
    autojac.jac_to_grad(list(model.parameters()), aggregator)


@case
def batched_impartial():
    return lambda losses, features: whole_jacobian(losses, IMTLG())


@case
def batched_pcgrad():
    return lambda losses, features: whole_jacobian(losses, PCGrad())


@case
def shared_trunk():
    def differentiate(losses, features):
        autojac.mtl_backward(losses, features=features)
        autojac.jac_to_grad(list(trunk.parameters()), MGDA())

    return differentiate


differentiate = chosen()
watched = trunk[0].weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(10):
    x, targets = torch.randn(16, 4), torch.randn(2, 16, 1)
    features = trunk(x)
    losses = [F.mse_loss(head(features), target) for head, target in zip(heads, targets, strict=True)]
    loss = sum(losses)
    optimizer.zero_grad()
    differentiate(losses, features)
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
