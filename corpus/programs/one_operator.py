"""One backward call through one of torch's operators, whose results feed two terms of the loss."""

import sys

import torch
from operator_samples import healthy_samples, loss_of

results, leaves = healthy_samples(sys.argv[1])[int(sys.argv[2])].run()
watched = leaves[0]
loss = loss_of(results)
loss.backward()
torch.save({"loss": loss.detach(), **{str(place): leaf.grad for place, leaf in enumerate(leaves)}}, "result.pt")
