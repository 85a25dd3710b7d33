"""torchrl's objectives on random transitions, with target networks where they have them."""

import torch
from cases import case, chosen
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, OneHot
from torchrl.modules import MLP, Actor, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives.value import GAE

ACTIONS = Bounded(-1, 1, (2,))


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[16])


def stochastic_actor():
    network = TensorDictModule(nn.Sequential(mlp(4, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        network, ["loc", "scale"], spec=ACTIONS, distribution_class=TanhNormal, return_log_prob=True
    )


def action_value():
    return ValueOperator(mlp(6, 1), ["observation", "action"])


def transitions(actor):
    after = {"observation": torch.randn(16, 4), "reward": torch.randn(16, 1), "done": torch.rand(16, 1) < 0.1}
    batch = TensorDict({"observation": torch.randn(16, 4), "next": {**after, "terminated": after["done"]}}, [16])
    with torch.no_grad():
        return actor(batch)


def off_policy(actor, objective):
    return objective, lambda: transitions(actor), objectives.SoftUpdate(objective, eps=0.9)


def on_policy(kind):
    actor, critic = stochastic_actor(), ValueOperator(mlp(4, 1), ["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    return kind(actor, critic), lambda: advantage(transitions(actor)), None


@case
def ppo():
    return on_policy(objectives.ClipPPOLoss)


@case
def a2c():
    return on_policy(objectives.A2CLoss)


@case
def dqn():
    actor = QValueActor(mlp(4, 3), in_keys=["observation"], spec=OneHot(3))
    return off_policy(actor, objectives.DQNLoss(actor, action_space="one_hot"))


@case
def ddpg():
    actor = Actor(nn.Sequential(mlp(4, 2), nn.Tanh()), ["observation"])
    return off_policy(actor, objectives.DDPGLoss(actor, action_value()))


@case
def sac():
    actor = stochastic_actor()
    return off_policy(actor, objectives.SACLoss(actor, action_value()))


objective, collect, targets = chosen()
watched = next(parameter for parameter in objective.parameters() if parameter.ndim == 2)
optimizer = torch.optim.Adam(objective.parameters(), lr=1e-3)
for _ in range(10):
    terms = objective(collect())
    loss = sum(value for name, value in terms.items() if name.startswith("loss"))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if targets is not None:
        targets.step()
torch.save(dict(objective.named_parameters()), "result.pt")
