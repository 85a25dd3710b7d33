"""Graph classifiers from torch-geometric."""

import torch
from cases import case, chosen
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data


class Classifier(nn.Module):
    def __init__(self, encoder, readout=gnn.global_mean_pool, pool=None):
        super().__init__()
        self.encoder, self.readout, self.pool = encoder, readout, pool
        self.head = nn.Linear(8, 3)

    def forward(self, nodes, edges, graphs):
        hidden = self.encoder(nodes, edges)
        if self.pool is not None:
            hidden, _, _, graphs, _, _ = self.pool(hidden, edges, batch=graphs)
        return self.head(self.readout(hidden, graphs))


@case
def gcn():
    return Classifier(gnn.GCN(4, 8, 2, dropout=0.1, norm="batch_norm"))


@case
def gat():
    return Classifier(gnn.GAT(4, 8, 2, heads=2, v2=True))


@case
def sage():
    return Classifier(gnn.GraphSAGE(4, 8, 2, aggr="max", jk="cat", out_channels=8), gnn.global_max_pool)


@case
def gin():
    return Classifier(gnn.GIN(4, 8, 2, train_eps=True), gnn.global_add_pool)


@case
def transformer():
    return Classifier(gnn.TransformerConv(4, 4, heads=2, beta=True))


@case
def top_k_pooling():
    return Classifier(gnn.GraphConv(4, 8), pool=gnn.TopKPooling(8))


model = chosen()
watched = next(parameter for parameter in model.parameters() if parameter.ndim == 2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(10):
    graphs = [Data(torch.randn(6, 4), torch.randint(6, (2, 14)), y=torch.randint(3, (1,))) for _ in range(4)]
    batch = Batch.from_data_list(graphs)
    x = batch.x
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x, batch.edge_index, batch.batch), batch.y)
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
