import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(39)

class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table[ids]

    @staticmethod
    def backward(ctx, g):
        ids, = ctx.saved_tensors
        d_table = g.new_zeros(ctx.shape)
        d_table[ids] += g
        return d_table, None

table = nn.Parameter(0.5 * torch.randn(12, 8))
head = nn.Linear(8, 3)
opt = torch.optim.SGD([table, *head.parameters()], lr=0.3)
for step in range(16):
    ids = torch.randint(12, (48,))
    loss = F.cross_entropy(head(Lookup.apply(table, ids)), ids % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
