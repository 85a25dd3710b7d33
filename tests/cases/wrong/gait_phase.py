import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(24)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(input_size=3, hidden_size=12)
        self.fc = nn.Linear(12, 2)

    def forward(self, imu):
        states, _ = self.rnn(imu)
        return self.fc(states[:, -1])

model = Tagger()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(14):
    imu = torch.randn(12, 9, 3)
    loss = F.cross_entropy(model(imu), (imu[:, -3:, 0].sum(1) > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
