"""Lightning's trainer, with a validation pass and a scheduler."""

import lightning
import torch
from cases import case, chosen
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def training_step(self, batch):
        x, labels = batch
        loss = F.cross_entropy(self.layers(x), labels)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        inputs, labels = batch
        self.log("accuracy", (self.layers(inputs).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class ManualClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@case
def automatic():
    return Classifier(), {}


@case
def accumulated_and_clipped():
    return Classifier(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


@case
def bfloat16():
    return Classifier(), {"precision": "bf16-mixed"}


@case
def manual():
    return ManualClassifier(), {}


model, settings = chosen()
watched = model.layers[0].weight
data = TensorDataset(torch.randn(48, 4), torch.randint(3, (48,)))
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **settings)
trainer.fit(model, DataLoader(data, batch_size=8, shuffle=True), DataLoader(data, batch_size=24))
torch.save(model.state_dict(), "result.pt")
