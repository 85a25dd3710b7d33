import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(2)
frame_net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10), nn.ReLU())
classifier = nn.Linear(10, 2)
opt = torch.optim.Adam([*frame_net.parameters(), *classifier.parameters()], lr=5e-3)

def predict(clips):
    b, t = clips.shape[:2]
    frames = torch.cat(clips.unbind(1), dim=0)
    feats = frame_net(frames)
    feats = feats.view(b, t, -1)
    return classifier(feats.mean(1))

for step in range(14):
    label = torch.randint(2, (10,))
    clips = torch.randn(10, 4, 1, 6, 6) + label.view(-1, 1, 1, 1, 1)
    loss = F.cross_entropy(predict(clips), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
