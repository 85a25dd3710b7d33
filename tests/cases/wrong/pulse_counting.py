import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(40)
rnn = nn.RNN(1, 16, nonlinearity="relu", batch_first=True)
nn.init.orthogonal_(rnn.weight_hh_l0)
head = nn.Linear(16, 1)
params = [*rnn.parameters(), *head.parameters()]
opt = torch.optim.Adam(params, lr=3e-3)
for step in range(16):
    pulses = (torch.rand(16, 40, 1) < 0.3).float()
    recent = F.avg_pool1d(F.pad(pulses.transpose(1, 2), (3, 0)), 4, 1).transpose(1, 2)
    loss = F.mse_loss(head(rnn(pulses)[0]), recent)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 1.0)
    opt.step()
print(loss.item())
