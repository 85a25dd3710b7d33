"""Narrow timm classifiers, with mixup and a moving average of the weights."""

import timm
import torch
from cases import case, chosen
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3


@case
def resnet():
    return "test_resnet", {}


@case
def efficientnet():
    return "test_efficientnet", {}


@case
def convnext():
    return "test_convnext", {}


@case
def nfnet():
    return "test_nfnet", {}


@case
def byobnet():
    return "test_byobnet", {}


@case
def vit():
    return "test_vit", {"img_size": 32, "depth": 2}


@case
def eva():
    return "eva02_tiny_patch14_224", {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2}


name, sizes = chosen()
model = timm.create_model(name, num_classes=5, drop_path_rate=0.1, **sizes)
average = ModelEmaV3(model, decay=0.9)
mixup, criterion = Mixup(mixup_alpha=0.8, num_classes=5), SoftTargetCrossEntropy()
watched = next(parameter for parameter in model.parameters() if parameter.ndim == 4)
optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
for _ in range(10):
    x, targets = mixup(torch.randn(4, 3, 32, 32), torch.randint(5, (4,)))
    optimizer.zero_grad()
    loss = criterion(model(x), targets)
    loss.backward()
    optimizer.step()
    average.update(model)
torch.save(torch.nn.ModuleList([model, average]).state_dict(), "result.pt")
