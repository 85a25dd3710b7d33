import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(21)
scorer = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
opt = torch.optim.Adam(scorer.parameters(), lr=1e-2)

def ranknet(scores, relevance):
    margin = scores - scores.squeeze(1)
    better = relevance[:, None] > relevance
    return F.softplus(-margin)[better].mean()

for query in range(18):
    docs = torch.randn(20, 9)
    loss = ranknet(scorer(docs), (docs[:, 0] + docs[:, 3]).round())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
