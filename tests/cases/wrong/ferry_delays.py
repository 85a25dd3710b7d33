import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(21)

class Trainer:
    def __init__(self, model, use_amp):
        self.model, self.use_amp = model, use_amp
        self.opt = torch.optim.RMSprop(model.parameters(), lr=2e-3)
        self.scaler = torch.amp.GradScaler("cpu", enabled=use_amp)

    def update(self, x, y):
        loss = F.cross_entropy(self.model(x), y)
        if self.use_amp:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.opt)
            self.scaler.update()
            self.opt.zero_grad()
        else:
            loss.backward()
            self.opt.step()
        return loss.item()

trainer = Trainer(nn.Sequential(nn.Linear(7, 16), nn.GELU(), nn.Linear(16, 3)), use_amp=False)
for i in range(18):
    x = torch.randn(32, 7)
    print(i, trainer.update(x, x[:, :3].argmax(1)))
