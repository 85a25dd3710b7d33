import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(15)

class Infiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(5, 8)
        self.rnn = nn.LSTM(8, 10, batch_first=True, bidirectional=True)
        self.out = nn.Linear(20, 4)

    def forward(self, bases):
        return self.out(self.rnn(self.emb(bases))[0])

model = Infiller()
opt = torch.optim.Adam(model.parameters(), lr=2e-2)
for step in range(15):
    dna = (torch.randint(4, (12, 1)) + torch.arange(10)) % 4
    hidden = torch.rand(12, 10) < 0.25
    loss = F.cross_entropy(model(dna.masked_fill(hidden, 4))[hidden], dna[hidden])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
