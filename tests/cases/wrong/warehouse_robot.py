import torch
import torch.nn as nn
import torch.nn.functional as F
import copy

torch.manual_seed(26)
online = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 3))
target = copy.deepcopy(online).requires_grad_(False)
opt = torch.optim.Adam(online.parameters(), lr=3e-3)

def sync(src, dst):
    dst.load_state_dict(src.state_dict())

for step in range(20):
    s, a = torch.randn(32, 4), torch.randint(3, (32, 1))
    r, s2 = s.gather(1, a), 0.9 * s + 0.1 * torch.randn(32, 4)
    with torch.no_grad():
        y = r + 0.9 * target(s2).amax(1, keepdim=True)
    loss = F.smooth_l1_loss(online(s).gather(1, a), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    sync(target, online)
print(loss.item())
