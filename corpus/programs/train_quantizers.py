"""Autoencoders around vector-quantize-pytorch, which detaches and updates its codebooks on purpose."""

import torch
import vector_quantize_pytorch as vq
from cases import case, chosen
from torch import nn
from torch.nn import functional as F


@case
def moving_average():
    return vq.VectorQuantize(dim=8, codebook_size=16, rotation_trick=False, threshold_ema_dead_code=2)


@case
def rotation_trick():
    return vq.VectorQuantize(dim=8, codebook_size=16, rotation_trick=True, kmeans_init=True, use_cosine_sim=True)


@case
def learned_codebook():
    return vq.VectorQuantize(dim=8, codebook_size=16, learnable_codebook=True, ema_update=False)


@case
def residual():
    return vq.ResidualVQ(dim=8, codebook_size=16, num_quantizers=3)


@case
def finite_scalar():
    return vq.FSQ([5, 5, 3], dim=8)


@case
def lookup_free():
    return vq.LFQ(dim=8, codebook_size=16)


@case
def sim_vq():
    return vq.SimVQ(dim=8, codebook_size=16)


model = nn.ModuleDict({"encoder": nn.Linear(6, 8), "quantizer": chosen(), "decoder": nn.Linear(8, 6)})
watched = model.encoder.weight
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(10):
    x = torch.randn(4, 12, 6)
    codes, _, *penalties = model.quantizer(model.encoder(x))
    loss = F.mse_loss(model.decoder(codes), x) + sum(penalty.sum() for penalty in penalties)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
