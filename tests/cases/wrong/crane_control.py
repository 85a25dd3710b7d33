import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(35)
actor = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2), nn.Tanh())
critic = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
opt_a = torch.optim.Adam(actor.parameters(), lr=3e-3)
opt_c = torch.optim.Adam(critic.parameters(), lr=1e-2)
for it in range(24):
    s = torch.randn(48, 4)
    with torch.no_grad():
        a = actor(s) + 0.3 * torch.randn(48, 2)
        r = -(a - 0.5 * s[:, :2]).pow(2).sum(1, keepdim=True)
    q_loss = F.mse_loss(critic(torch.cat([s, a], 1)), r)
    critic.zero_grad()
    q_loss.backward()
    opt_c.step()
    if it % 2 == 1:
        actor.zero_grad()
        (-critic(torch.cat([s, actor(s)], 1)).mean()).backward()
        opt_a.step()
print(q_loss.item())
