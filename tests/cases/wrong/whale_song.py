import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(9)

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(6, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        self.head = nn.Linear(16, 2)

    def forward(self, frames):
        return self.head(self.block(self.proj(frames)).mean(0))

model = Encoder()
opt = torch.optim.Adam(model.parameters(), lr=5e-3)
for step in range(14):
    frames = torch.randn(9, 12, 6)
    loss = F.cross_entropy(model(frames), (frames[..., 0].mean(0) > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
