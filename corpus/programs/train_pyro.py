"""Stochastic variational inference, where pyro makes the backward call and steps an optimizer for each parameter."""

import pyro
import torch
from cases import case, chosen
from pyro import distributions as dist
from pyro import infer
from pyro.infer import autoguide
from torch import nn

pyro.clear_param_store()
data = torch.randn(16, 4)


def linear_model():
    weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 1).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(data)):
        pyro.sample("y", dist.Normal(data[:, :3] @ weights, noise), obs=data[:, 3])


def amortised(prior, posterior, objective):
    encoder, decoder = nn.Sequential(nn.Linear(4, 8), nn.Softplus(), nn.Linear(8, 4)), nn.Linear(2, 4)

    def model():
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(data)):
            code = pyro.sample("code", prior.expand([2]).to_event(1))
            pyro.sample("data", dist.Normal(decoder(code), 1).to_event(1), obs=data)

    def guide():
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(data)):
            pyro.sample("code", posterior(*encoder(data).chunk(2, 1)).to_event(1))

    return model, guide, objective, encoder[0].weight


@case
def regression():
    guide = autoguide.AutoMultivariateNormal(linear_model)
    guide()
    return linear_model, guide, infer.Trace_ELBO(), guide.loc


@case
def vae():
    return amortised(dist.Normal(0.0, 1.0), lambda a, b: dist.Normal(a, b.exp()), infer.TraceMeanField_ELBO())


@case
def score_function():
    return amortised(dist.Bernoulli(0.5), lambda a, b: dist.Bernoulli(logits=a - b), infer.TraceGraph_ELBO())


@case
def enumerated_mixture():
    centres = pyro.param("centres", torch.randn(3, 4))

    @infer.config_enumerate
    def model():
        weights = pyro.param("weights", torch.ones(3) / 3, constraint=dist.constraints.simplex)
        with pyro.plate("rows", len(data)):
            cluster = pyro.sample("cluster", dist.Categorical(weights))
            pyro.sample("data", dist.Normal(pyro.param("centres")[cluster], 1).to_event(1), obs=data)

    return model, lambda: None, infer.TraceEnum_ELBO(max_plate_nesting=1), centres


model, guide, objective, watched = chosen()
svi = infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-2}), objective)
for _ in range(10):
    svi.step()
torch.save({name: value.detach() for name, value in pyro.get_param_store().named_parameters()}, "result.pt")
