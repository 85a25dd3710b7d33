import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(7)
teacher = nn.Linear(10, 5).requires_grad_(False)
student = nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 5))
opt = torch.optim.Adam(student.parameters(), lr=1e-2)
kl = nn.KLDivLoss(reduction="batchmean")
tau = 2.0
for step in range(18):
    x = torch.randn(32, 10)
    soft_targets = F.softmax(4 * teacher(x) / tau, dim=1)
    soft_preds = F.softmax(student(x) / tau, dim=1)
    loss = kl(soft_preds, soft_targets) * tau ** 2
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
