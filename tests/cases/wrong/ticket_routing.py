import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(31)

class Router(nn.Module):
    def __init__(self, hidden=10):
        super().__init__()
        self.emb = nn.Embedding(25, 8)
        self.gru = nn.GRU(8, hidden, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * hidden, 3)

    def forward(self, words):
        _, h = self.gru(self.emb(words))
        summary = h.reshape(words.size(0), -1)
        return self.out(summary)

net = Router()
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
for step in range(14):
    words = torch.randint(25, (16, 6))
    loss = F.cross_entropy(net(words), words[:, 0] % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
