"""Several models trained as one, with their parameters stacked."""

import copy

import torch
from cases import case, chosen
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F


@case
def mlps():
    return [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2)) for _ in range(3)]


@case
def batch_norms():
    return [nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)) for _ in range(3)]


def predict(weights, statistics, inputs):
    return functional_call(skeleton, (weights, statistics), (inputs,))


members = chosen()
params, buffers = stack_module_state(members)
skeleton = copy.deepcopy(members[0]).to("meta")
watched = params["0.weight"]
optimizer = torch.optim.Adam(params.values(), lr=1e-2)
for _ in range(10):
    x, y = torch.randn(8, 4), torch.randn(8, 2)
    optimizer.zero_grad()
    predictions = vmap(predict, in_dims=(0, 0, None), randomness="different")(params, buffers, x)
    loss = F.mse_loss(predictions, y.expand_as(predictions))
    loss.backward()
    optimizer.step()
torch.save(params | buffers, "result.pt")
