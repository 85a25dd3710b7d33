"""A small GPT whose warm-up never ends: the learning rate rises until the run breaks. `-- --warm-up 20` mends it.

gradtrace watch sample_models/diverging.py --seed 0 -o run.gtrace
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

# A broken run magnifies rounding. In float64, and ended soon after it breaks, it is the same on any processor.
torch.set_default_dtype(torch.float64)
WORDS, WIDTH, LENGTH = 32, 32, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, h):
        q, k, v = self.qkv(self.norm1(h)).chunk(3, dim=-1)
        h = h + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return h + self.mlp(self.norm2(h))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids) + self.places.weight))


def batch(size=8):
    """Text that counts upward, now and then by two."""
    strides = 1 + (torch.rand(size, LENGTH + 1) < 0.2)
    text = (torch.randint(WORDS, (size, 1)) + strides.cumsum(1)) % WORDS
    return text[:, :-1], text[:, 1:]


parser = argparse.ArgumentParser()
parser.add_argument("--warm-up", type=int, default=1000, help="steps for which the learning rate rises")
warm_up = parser.parse_args().warm_up
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step + 1, warm_up) / 50)
for _ in range(220):
    ids, targets = batch()
    loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
