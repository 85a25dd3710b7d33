import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(34)
model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 3))
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu")
for i in range(1, 29):
    x = torch.randn(16, 12)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1)) / 2
    scaler.scale(loss).backward()
    if i % 2 == 0:
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
print(loss.item())
