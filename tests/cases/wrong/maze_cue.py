import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(13)

class Recall(nn.Module):
    def __init__(self):
        super().__init__()
        self.cue = nn.Embedding(3, 16)
        self.rnn = nn.RNN(2, 16, batch_first=True)
        self.out = nn.Linear(16, 3)

    def forward(self, cue, corridor):
        _, h = self.rnn(corridor, self.cue(cue).unsqueeze(0))
        return self.out(h[0])

model = Recall()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for trial in range(14):
    cue = torch.randint(3, (16,))
    corridor = torch.randn(16, 60, 2)
    loss = F.cross_entropy(model(cue, corridor), cue)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
