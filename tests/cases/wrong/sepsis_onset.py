import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(27)
gru = nn.GRU(5, 12, batch_first=True)
out = nn.Linear(12, 1)
params = [*gru.parameters(), *out.parameters()]
opt = torch.optim.SGD(params, lr=0.05)

def fit_batch(vitals, score):
    opt.zero_grad()
    _, h = gru(vitals)
    loss = F.mse_loss(out(h[-1]).flatten(), score)
    loss.backward()
    opt.step()
    nn.utils.clip_grad_value_(params, 0.25)
    return loss.item()

for n in range(15):
    vitals = torch.randn(16, 6, 5)
    print(fit_batch(vitals, 3 + vitals[:, -2:, 0].sum(1)))
