import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(8)
V, D, T = 15, 16, 10
emb, qkv, head = nn.Embedding(V, D), nn.Linear(D, 3 * D, bias=False), nn.Linear(D, V)
pos = nn.Parameter(0.1 * torch.randn(T, D))
opt = torch.optim.Adam([pos, *emb.parameters(), *qkv.parameters(), *head.parameters()], lr=1e-2)
visible = torch.ones(T, T, dtype=torch.bool).tril(diagonal=1)

def decode(residues):
    h = emb(residues) + pos
    q, k, v = qkv(h).chunk(3, dim=-1)
    h = h + F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
    return head(h)

for step in range(15):
    chain = torch.randint(1, 5, (8, T + 1)).cumsum(1) % V
    inputs, targets = chain[:, :-1], chain[:, 1:]
    loss = F.cross_entropy(decode(inputs).reshape(-1, V), targets.reshape(-1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
