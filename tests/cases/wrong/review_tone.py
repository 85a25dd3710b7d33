import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(12)

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.norm = nn.LayerNorm(16)
        self.fc = nn.Linear(16, 2)

    def forward(self, tokens):
        return self.fc(self.norm(self.embed(tokens).mean(1)))

model = Classifier().to(torch.bfloat16)
opt = torch.optim.AdamW(model.parameters(), lr=2e-5)
for step in range(20):
    tokens = torch.randint(30, (32, 7))
    label = (tokens.float().mean(1) > 14.5).long()
    loss = F.cross_entropy(model(tokens).float(), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
