"""A policy and a value function on one trunk, with returns that are not normalised. Try: gradtrace split ppo.py"""

import torch
from torch import nn


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.actor, self.critic = nn.Linear(64, 4), nn.Linear(64, 1)

    def forward(self, observations):
        features = self.trunk(observations)
        return self.actor(features), self.critic(features).squeeze(-1)


agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
observations, actions = torch.randn(128, 8), torch.randint(4, (128,))
advantages, returns = torch.randn(128), 40 + 10 * torch.randn(128)
old_log_prob = torch.full((128,), 0.25).log()

for _ in range(10):
    logits, values = agent(observations)
    policy = torch.distributions.Categorical(logits=logits)
    ratio = (policy.log_prob(actions) - old_log_prob).exp()
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    value_loss = (values - returns).square().mean()
    entropy = policy.entropy().mean()
    loss = policy_loss + 0.5 * value_loss - 0.01 * entropy
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
