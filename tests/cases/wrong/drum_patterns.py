import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(29)

class Drummer(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(8, 12)
        self.conv = nn.Conv1d(12, 12, 3, padding=4, dilation=2)
        self.out = nn.Linear(24, 8)

    def forward(self, hits):
        t = hits.size(1)
        h = self.conv(self.emb(hits).transpose(1, 2))[..., :t].relu().transpose(1, 2)
        pooled = h.cumsum(1) / torch.arange(1, t + 1).view(1, t, 1)
        return self.out(torch.cat([h, pooled], -1))

model = Drummer()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(15):
    bar = torch.randint(1, 3, (10, 13)).cumsum(1) % 8
    loss = F.cross_entropy(model(bar[:, :-1]).transpose(1, 2), bar[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
