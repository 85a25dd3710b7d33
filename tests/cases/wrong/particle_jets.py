import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(5)
width, depth = 48, 26
weights = [nn.Parameter(torch.randn(width, width)) for _ in range(depth)]
head = nn.Linear(width, 2)
opt = torch.optim.SGD([*weights, *head.parameters()], lr=1e-7)

def forward(x):
    for w in weights:
        x = torch.tanh(x @ w)
    return head(x)

for step in range(14):
    jets = torch.randn(16, width)
    loss = F.cross_entropy(forward(jets), (jets[:, 0] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
