import torch
import torch.nn as nn

torch.manual_seed(14)
segmenter = nn.Sequential(
    nn.Conv2d(2, 6, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(6, 1, 1),
    nn.Sigmoid(),
)
criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))
opt = torch.optim.Adam(segmenter.parameters(), lr=1e-2)
for step in range(15):
    radar = torch.randn(6, 2, 8, 8)
    water = (radar[:, :1] < -0.4).float()
    loss = criterion(segmenter(radar), water)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
