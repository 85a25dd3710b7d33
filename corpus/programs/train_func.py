"""Ordinary backward calls, on losses that torch.func's transforms help to compute."""

import torch
from cases import case, chosen
from torch import nn
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
params = dict(model.named_parameters())


def energy(point):
    return model(point).square().sum()


def error(weights, inputs, targets):
    return F.mse_loss(functional_call(model, weights, (inputs,)), targets)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value):
        return value**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        (value,) = ctx.saved_tensors
        return 3 * value**2 * gradient


@case
def vmap_model():
    return lambda x, y: vmap(model)(x)


@case
def vmap_in_chunks():
    return lambda x, y: vmap(model, chunk_size=4)(x)


@case
def vmap_nested():
    return lambda x, y: vmap(lambda a: vmap(lambda b: model(a - b))(x))(x)


@case
def vmap_dropout():
    return lambda x, y: vmap(lambda row: F.dropout(model(row), 0.2), randomness="different")(x)


@case
def input_gradient():
    return lambda x, y: vmap(grad(energy))(x)


@case
def second_derivative():
    return lambda x, y: vmap(grad(lambda row: grad(energy)(row).sum()))(x)


@case
def custom_function():
    return lambda x, y: vmap(grad(lambda row: Cube.apply(model(row)).sum()))(x)


@case
def reverse_jacobian():
    return lambda x, y: vmap(jacrev(model))(x)


@case
def reverse_jacobian_in_chunks():
    return lambda x, y: jacrev(model, chunk_size=1)(x[0])


@case
def forward_jacobian():
    return lambda x, y: vmap(jacfwd(model))(x)


@case
def laplacian():
    return lambda x, y: vmap(hessian(energy))(x).diagonal(dim1=1, dim2=2).sum(1)


@case
def directional_derivative():
    return lambda x, y: jvp(model, (x,), (torch.randn_like(x),))[1]


@case
def pullback():
    return lambda x, y: vjp(model, x)[1](y)[0]


@case
def hessian_vector_product():
    return lambda x, y: jvp(grad(energy), (x,), (torch.randn_like(x),))[1]


@case
def functionalized():
    return lambda x, y: functionalize(lambda rows: model(rows).clone().mul_(2))(x)


@case
def linearized_weight():
    def penalty(x, y):
        _, derivative = linearize(torch.sin, y)
        return model(x) * derivative(y)

    return penalty


@case
def per_sample_gradient_norm():
    return lambda x, y: vmap(grad(error), in_dims=(None, 0, 0))(params, x, y)["0.weight"]


@case
def tangent_kernel():
    def kernel(x, y):
        jacobians = vmap(jacrev(lambda weights, row: functional_call(model, weights, (row,))), (None, 0))(params, x)
        features = torch.cat([jacobian.flatten(1) for jacobian in jacobians.values()], 1)
        return features @ features.T / features.shape[1]

    return kernel


@case
def meta_learning():
    def adapted_error(inputs, targets):
        gradients = grad(error)(params, inputs[:2], targets[:2])
        return error({name: params[name] - 0.1 * gradients[name] for name in params}, inputs[2:], targets[2:])

    return lambda x, y: vmap(adapted_error)(x.view(2, 4, 3), y.view(2, 4, 2))


penalty = chosen()
watched = model[0].weight
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(10):
    x, y = torch.randn(8, 3), torch.randn(8, 2)
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y) + 0.1 * penalty(x, y).square().mean()
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
