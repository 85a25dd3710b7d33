import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(4)

class EqualizedLinear(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n_out, n_in))
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.scale = (2 / n_in) ** 0.5

    def forward(self, x):
        return F.leaky_relu(F.linear(x, self.weight * self.scale, self.bias), 0.2)

model = nn.Sequential(*[EqualizedLinear(32, 32) for _ in range(14)], nn.Linear(32, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
x = torch.randn(64, 32)
gap = x[:, :3].mean(1, keepdim=True) + 1
for step in range(15):
    loss = F.mse_loss(model(x), gap)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
