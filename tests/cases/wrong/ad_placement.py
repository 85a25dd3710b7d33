import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
value = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam([*policy.parameters(), *value.parameters()], lr=1e-2)
for episode in range(18):
    users = torch.randn(32, 5)
    dist = torch.distributions.Categorical(logits=policy(users))
    slot = dist.sample()
    reward = users.gather(1, slot[:, None])
    baseline = value(users)
    advantage = (reward - baseline).detach()
    policy_loss = -(dist.log_prob(slot) * advantage).mean()
    loss = policy_loss + 0.5 * F.mse_loss(baseline, reward)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(reward.mean().item())
