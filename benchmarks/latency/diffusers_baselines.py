"""Reference implementations of HFI, AEROBLADE and LatentTracer on diffusers and lpips."""

import warnings
from collections.abc import Mapping
from typing import Any

import lpips
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfi.models.perceptual import DISTANCES, load_metric_weights
from hfi.models.traced import decode_latent, encode_image

TRACER_STEPS = 100


def create_lpips_metric(vgg: Mapping[str, Tensor]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # lpips uses deprecated torchvision keywords
        metric = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    metric.load_state_dict(load_metric_weights("lpips"), strict=False)
    names = metric.net.state_dict()  # "slice2.5.weight" is torchvision's "features.5.weight"
    metric.net.load_state_dict({name: vgg[f"features.{name.partition('.')[2]}"] for name in names})
    return metric.eval().requires_grad_(False)


def create_dists_metric(vgg: Mapping[str, Tensor]) -> Any:
    """Create the authors' DISTS with the weights `vgg`, in place of torchvision's download."""
    from unittest.mock import patch

    import DISTS_pytorch
    from torchvision import models

    network = models.vgg16()
    network.load_state_dict(vgg, strict=False)
    with patch.object(models, "vgg16", return_value=network):
        metric = DISTS_pytorch.DISTS(load_weights=False)
    metric.load_state_dict(load_metric_weights("DISTS-pytorch"), strict=False)
    return metric.eval().requires_grad_(False)


class DiffusersDistance(nn.Module):
    """d(x) for (N, 3, S, S) in [0, 1]. `runs_all_levels` runs all of LPIPS, as the paper does."""

    def __init__(
        self, model: Any, vgg: Mapping[str, Tensor], distance: str, runs_all_levels: bool
    ) -> None:
        super().__init__()
        self.model, self.levels, self.runs_all_levels = model, DISTANCES[distance], runs_all_levels
        self.metric = create_dists_metric(vgg) if distance == "dists" else create_lpips_metric(vgg)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = 2 * inputs[0] - 1
        reconstruction = decode_latent(self.model, encode_image(self.model, x.to(self.model.dtype)))
        reconstruction = reconstruction.clamp(-1, 1).float()
        if 0 in self.levels:
            return torch.as_tensor(self.metric(inputs[0], (reconstruction + 1) / 2)).reshape(-1)
        if self.runs_all_levels:
            layers = self.metric(x, reconstruction, retPerLayer=True)[1]
            return torch.stack([layers[k - 1].flatten() for k in self.levels]).sum(0)
        a, b, terms = self.metric.scaling_layer(x), self.metric.scaling_layer(reconstruction), []
        for k in range(1, max(self.levels) + 1):
            level = getattr(self.metric.net, f"slice{k}")
            a, b = (level(image.to(self.model.dtype)) for image in (a, b))
            if k in self.levels:
                squares = (
                    lpips.normalize_tensor(a.float()) - lpips.normalize_tensor(b.float())
                ) ** 2
                terms.append(self.metric.lins[k - 1](squares).mean((1, 2, 3)))
        return torch.stack(terms).sum(0)

    def convert_to_fp16(self) -> "DiffusersDistance":
        """Convert the convolutions. The LPIPS head stays in FP32, since its eps underflows FP16."""
        nn.Module.half(self.model)
        if 0 not in self.levels and not self.runs_all_levels:
            self.metric.net.half()
        return self


def run_latent_tracer(model: Any, x: Tensor, steps: int = TRACER_STEPS) -> Tensor:
    """Fit a latent to one image in [0, 1] with Adam, and return the lowest loss."""
    scale = model.config.get("scaling_factor", 1.0)
    with torch.no_grad():
        latent = encode_image(model, 2 * x - 1) * scale
    optimizer, losses = torch.optim.Adam([latent.requires_grad_()]), []
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.05 if step == 0 else 0.025 if step <= 50 else 0.0125
            loss = F.mse_loss((decode_latent(model, latent / scale) / 2 + 0.5).clamp(0, 1), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses).min()
