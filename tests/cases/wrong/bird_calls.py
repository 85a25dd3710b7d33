import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(6)
net = nn.Sequential(nn.Conv1d(1, 6, 5), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4))
opt = torch.optim.Adam(net.parameters(), lr=5e-3)
templates = torch.randn(4, 1, 16)
for update in range(14):
    species = torch.randint(4, (32,))
    audio = templates[species] + 0.5 * torch.randn(32, 1, 16)
    running = 0.0
    for xs, ys in zip(audio.chunk(4), species.chunk(4)):
        loss = F.cross_entropy(net(xs), ys) / 4
        opt.zero_grad()
        loss.backward()
        running += loss.item()
    opt.step()
    print(update, running)
