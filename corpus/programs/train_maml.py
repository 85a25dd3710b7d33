"""Meta-learning on sine waves, with two inner steps for each task."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
watched = model[0].weight
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(10):
    losses = []
    for phase in torch.rand(2):
        support, query = torch.randn(2, 8, 1)
        weights = dict(model.named_parameters())
        for _ in range(2):
            inner = F.mse_loss(functional_call(model, weights, (support,)), torch.sin(support + phase))
            gradients = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: weights[name] - 0.05 * step for name, step in zip(weights, gradients, strict=True)}
        losses.append(F.mse_loss(functional_call(model, weights, (query,)), torch.sin(query + phase)))
    optimizer.zero_grad()
    loss = torch.stack(losses).mean()
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
