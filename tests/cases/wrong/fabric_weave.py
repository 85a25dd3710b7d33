import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(6)
convs = [nn.Conv2d(1 if i == 0 else 6, 6, 3, padding=1) for i in range(9)]
for conv in convs:
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.constant_(conv.bias, 0.1)
body = [m for conv in convs for m in (conv, nn.ReLU())]
model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for step in range(14):
    label = torch.randint(2, (8,))
    patch = torch.randn(8, 1, 6, 6) + label.view(8, 1, 1, 1)
    loss = F.cross_entropy(model(patch), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
