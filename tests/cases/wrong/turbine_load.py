import torch
import torch.nn as nn

torch.manual_seed(13)
model = nn.Sequential(nn.Linear(6, 32), nn.ELU(), nn.Linear(32, 2))
trainable = filter(lambda p: p.requires_grad, model.parameters())
opt = torch.optim.SGD(trainable, lr=0.01)
criterion = nn.MSELoss()
mixing = 2 * torch.randn(6, 2)
history = []
for step in range(20):
    wind = torch.randn(24, 6)
    opt.zero_grad()
    loss = criterion(model(wind), wind @ mixing)
    loss.backward()
    nn.utils.clip_grad_norm_(trainable, 1.0)
    opt.step()
    history.append(loss.item())
print(history[-1])
