import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)

class NextItem(nn.Module):
    def __init__(self, items=20, dim=12):
        super().__init__()
        self.emb = nn.Embedding(items, dim)
        self.gru = nn.GRU(dim, dim, batch_first=True)
        self.score = nn.Linear(2 * dim, items)

    def forward(self, clicks):
        e = self.emb(clicks)
        local, _ = self.gru(e)
        taste = e.mean(dim=1, keepdim=True).expand_as(local)
        return self.score(torch.cat([local, taste], -1))

model = NextItem()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(14):
    clicks = (torch.randint(20, (16, 1)) + torch.randint(1, 4, (16, 7)).cumsum(1)) % 20
    logits = model(clicks)
    loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), clicks[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
