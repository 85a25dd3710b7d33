import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(11)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
slow = {k: v.clone() for k, v in model.state_dict().items()}
for step in range(1, 25):
    x = torch.randn(48, 6)
    y = (x[:, :1] - x[:, 5:] > 0).float()
    opt.zero_grad()
    loss = F.binary_cross_entropy_with_logits(model(x), y)
    loss.backward()
    opt.step()
    if step % 4 == 0:
        slow = {k: slow[k].lerp(v, 0.5) for k, v in model.state_dict().items()}
        model.load_state_dict(slow)
print(loss.item())
