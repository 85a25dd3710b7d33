import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(30)

class ChordLM(nn.Module):
    def __init__(self, vocab=12, dim=16, length=8):
        super().__init__()
        self.tok, self.pos = nn.Embedding(vocab, dim), nn.Embedding(length, dim)
        self.attn = nn.MultiheadAttention(dim, 2, batch_first=True)
        self.out = nn.Linear(dim, vocab)

    def forward(self, ids):
        t = ids.size(1)
        h = self.tok(ids) + self.pos(torch.arange(t))
        mask = torch.triu(torch.ones(t, t), diagonal=1)
        h = h + self.attn(h, h, h, attn_mask=mask)[0]
        return self.out(h)

model = ChordLM()
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(14):
    song = torch.randint(1, 4, (12, 9)).cumsum(1) % 12
    loss = F.cross_entropy(model(song[:, :-1]).flatten(0, 1), song[:, 1:].flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
