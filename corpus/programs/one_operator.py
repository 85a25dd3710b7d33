"""One backward call through one of torch's operators, whose results feed two terms of the loss."""

import sys

import torch
from operator_samples import load, loss_of

operator, leaves = load(sys.argv[1], int(sys.argv[2]))
watched = leaves[0]
loss = loss_of(operator(leaves))
loss.backward()
torch.save({"loss": loss.detach(), **{str(place): leaf.grad for place, leaf in enumerate(leaves)}}, "result.pt")
