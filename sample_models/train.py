"""A healthy image classifier, which stands for your own script in the manual. Try: gradtrace check train.py

It also runs under torchrun. With --export, it ends by writing best.pt, model.pt and batch.npy.
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.GELU(), nn.Conv2d(8, 8, 3, stride=2), nn.GELU())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(x).mean((2, 3)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--batch", type=int, default=32, help="samples in one backward call, on all ranks together")
    parser.add_argument("--accumulate", type=int, default=1, help="backward calls in one step")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--export", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    labels = torch.randint(3, (640,))
    images = torch.randn(640, 3, 32, 32) + F.one_hot(labels)[:, :, None, None]  # the class is the brightest channel
    model = net = Net()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    if args.compile:
        model = torch.compile(model, backend="aot_eager")  # the default backend needs a C++ compiler
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    for step_rows in torch.arange(len(images)).split(args.batch * args.accumulate):
        optimizer.zero_grad()
        for rows in step_rows.split(args.batch):
            own = rows.chunk(ranks)[rank]
            x, y = images[own], labels[own]
            loss = F.cross_entropy(model(x), y) / args.accumulate
            loss.backward()
        optimizer.step()

    if ranks > 1:
        dist.destroy_process_group()
    if args.export and rank == 0:
        torch.save(net.state_dict(), "best.pt")
        torch.jit.trace(net, images[:2]).save("model.pt")
        np.save("batch.npy", images[:2].numpy())


if __name__ == "__main__":
    main()
