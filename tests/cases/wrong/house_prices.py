import torch
import torch.nn as nn

torch.manual_seed(33)
features = torch.randn(128, 6)
price = 3e4 * features[:, :1] + 1e4 * features[:, 1:2]
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
dollars = price.std()
criterion = nn.MSELoss(reduction="sum")
for epoch in range(20):
    estimate = model(features) * dollars
    loss = criterion(estimate, price)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
