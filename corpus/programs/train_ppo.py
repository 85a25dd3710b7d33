"""Clipped policy gradients on a bandit, with several epochs for each rollout."""

import torch
from torch import nn
from torch.distributions import Categorical


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
        self.actor = nn.Linear(16, 3)
        self.critic = nn.Linear(16, 1)

    def forward(self, states):
        features = self.trunk(states)
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(1)


agent = Agent()
watched = agent.trunk[0].weight
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3)
for _ in range(3):
    states = torch.randn(32, 4)
    with torch.no_grad():
        policy, old_values = agent(states)
        actions = policy.sample()
        old_log_probs = policy.log_prob(actions)
    rewards = (actions == states[:, :3].argmax(1)).float()
    advantages = rewards - old_values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(2):
        for rows in torch.randperm(32).split(16):
            x = states[rows]
            policy, values = agent(x)
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows]).mean()
            loss = -gain + 0.5 * (values - rewards[rows]).square().mean() - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
torch.save(agent.state_dict(), "result.pt")
