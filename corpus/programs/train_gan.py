"""A generator and a critic that take turns."""

import torch
from cases import case, chosen
from torch import nn
from torch.nn import functional as F


def make_critic(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(4, 16)), nn.LeakyReLU(0.2), wrap(nn.Linear(16, 1, bias=False)))


def logistic(real, fake):
    return F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()


@case
def non_saturating():
    return make_critic(), logistic


@case
def spectral_norm():
    return make_critic(nn.utils.parametrizations.spectral_norm), logistic


@case
def gradient_penalty():
    def wasserstein(real, fake):
        between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return make_critic(), wasserstein


critic, critic_loss = chosen()
generator = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
watched = next(critic.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3)
for _ in range(6):
    x = torch.randn(16, 4) + 2
    fake = generator(torch.randn(16, 3))
    critic_optimizer.zero_grad()
    critic_loss(x, fake.detach()).backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    generator_optimizer.step()
torch.save(nn.ModuleList([generator, critic]).state_dict(), "result.pt")
