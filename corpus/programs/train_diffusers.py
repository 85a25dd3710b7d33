"""Tiny denoisers, and an autoencoder."""

import diffusers
import torch
from cases import case, chosen
from torch.nn import functional as F

WIDTHS = {"in_channels": 2, "out_channels": 2, "layers_per_block": 1, "norm_num_groups": 2}
scheduler = diffusers.DDPMScheduler(num_train_timesteps=100)


def denoising(clean, **condition):
    noise, times = torch.randn_like(clean), torch.randint(100, (len(clean),))
    return F.mse_loss(model(scheduler.add_noise(clean, noise, times), times, **condition).sample, noise)


@case
def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(**WIDTHS, **blocks, block_out_channels=(8, 16)), denoising


@case
def conditional_unet():
    model = diffusers.UNet2DConditionModel(
        **WIDTHS,
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, lambda clean: denoising(clean, encoder_hidden_states=torch.randn(4, 3, 8))


@case
def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, in_channels=2, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    return model, lambda clean: denoising(clean, class_labels=torch.randint(10, (4,)))


@case
def autoencoder():
    def evidence_bound(clean):
        posterior = model.encode(clean).latent_dist
        return F.mse_loss(model.decode(posterior.sample()).sample, clean) + 1e-3 * posterior.kl().mean()

    return diffusers.AutoencoderKL(**WIDTHS, block_out_channels=(8,), latent_channels=2), evidence_bound


model, loss_of = chosen()
watched = next(model.parameters())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(10):
    x = torch.randn(4, 2, 8, 8)
    optimizer.zero_grad()
    loss = loss_of(x)
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), "result.pt")
