"""Saliency methods by name, the default for each kind of backbone, and two baselines that ignore the network.

Each method explains a contrast: a weighted sum of the logits, with one row of weights [classes] for each image.
"""

import copy
import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import checks
from ..models.maxmin import MaxMinConv2d
from ..models.network import Network
from .saliency import differentiating, guided_backprop

GUIDED, INTEGRATED, GRAD_CAM, OCCLUSION = "guided backpropagation", "integrated gradients", "Grad-CAM", "occlusion"
Method = Callable[[Network, Tensor, Tensor], Tensor]  # (network, images, contrasts) -> [images, channels or 1, h, w]
STEPS = 14  # along each side, for occlusion
SMALL = 64  # pixels a side, up to which a backbone's last maps are too coarse for Grad-CAM


class NoFeatureMaps(ValueError):
    """The backbone shows no maps that Grad-CAM could weigh."""


def centred(targets: Tensor, classes: int) -> Tensor:
    """Each target's logit less the mean logit: the part of it that softmax does not ignore."""
    return F.one_hot(targets, classes) - 1 / classes


def gap(targets: Tensor, rivals: Tensor, classes: int) -> Tensor:
    """Each target's logit less its rival's: the logarithm of the odds between them."""
    return (F.one_hot(targets, classes) - F.one_hot(rivals, classes)).float()


def _score(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    return (network(images) * contrasts).sum(dim=1)


class _Weighted(nn.Module):
    def __init__(self, network: Network, contrasts: Tensor) -> None:
        super().__init__()
        self.network, self.contrasts = network, contrasts

    def forward(self, images: Tensor) -> Tensor:
        return _score(self.network, images, self.contrasts)[:, None]


def guided(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    return guided_backprop(_Weighted(network, contrasts), images, 0)


def gradients(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    return torch.autograd.grad(_score(network, images.requires_grad_(), contrasts).sum(), images)[0]


def integrated_gradients(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    """From the image that the network normalises to zero, in 32 steps."""
    from captum.attr import IntegratedGradients

    if images.is_mps:  # Captum's step sizes are float64, which MPS lacks
        return integrated_gradients(copy.deepcopy(network).cpu(), images.cpu(), contrasts.cpu()).to(images.device)
    method, start = IntegratedGradients(partial(_score, network)), network.features.mean[None]
    options = {"n_steps": 32, "internal_batch_size": max(len(images), 8)}
    return method.attribute(images, start, additional_forward_args=(contrasts,), **options).to(images.dtype)


@torch.no_grad()
def occlusion(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    """Each patch in turn is replaced by what the network normalises to zero. Patches overlap by half."""
    from captum.attr import Occlusion

    strides = [max(side // STEPS, 2) for side in images.shape[2:]]
    patch, step = ((images.shape[1], *(times * stride for stride in strides)) for times in (2, 1))
    method, start = Occlusion(partial(_score, network)), network.features.mean[None]
    return method.attribute(images, patch, step, start, additional_forward_args=(contrasts,))


def grad_cam(network: Network, images: Tensor, contrasts: Tensor, signed: bool = False) -> Tensor:
    """Rectified unless `signed`. The maps of several stages are each scaled to a largest magnitude of 1, and summed."""
    base, maps = network.features.base, []

    def keep(channels: int | None, module: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        if not isinstance(output, Tensor) or output.ndim < 3:
            return None
        maps.append((output, channels))
        return output.clone()  # the next layer may work in place

    hooks = [stage.register_forward_hook(partial(keep, channels)) for stage, channels in _stages(base)]
    try:
        score = _score(network, images.requires_grad_(), contrasts).sum()
    finally:
        for hook in hooks:
            hook.remove()
    if not (maps := maps[-1:] if isinstance(base, nn.Sequential) and not hasattr(base, "feature_info") else maps):
        raise NoFeatureMaps("This backbone shows no feature maps, so it has no Grad-CAM. Choose another method.")
    total = torch.zeros_like(images[:, :1])
    for (output, channels), slope in zip(maps, torch.autograd.grad(score, [one for one, _ in maps]), strict=True):
        output, slope = (_as_grid(tensor.detach(), channels) for tensor in (output, slope))
        cam = (slope.mean(dim=(2, 3), keepdim=True) * output).sum(dim=1, keepdim=True)
        if len(maps) > 1:
            cam = cam / cam.abs().amax(dim=(2, 3), keepdim=True).clamp(min=1e-30)
        total = total + F.interpolate(cam if signed else cam.relu(), images.shape[2:], mode="bilinear")
    return total


def _stages(base: nn.Module) -> list[tuple[nn.Module, int | None]]:
    """With their channels, where known. Of a timm model, two from three quarters of its depth.

    A convolutional network's last stage alone is too coarse to find a small mark, and a transformer's last
    patch tokens have no effect on its class token.
    """
    if not hasattr(base, "feature_info"):
        return [(layer, None) for layer in base.children()]
    stages, modules = list(base.feature_info), dict(base.named_modules())  # type: ignore[arg-type]
    first = max(min(len(stages) - 2, 3 * len(stages) // 4), 0)
    return [(modules[one["module"]], one["num_chs"]) for one in stages[first:][:2] if one["module"] in modules]


def _as_grid(maps: Tensor, channels: int | None) -> Tensor:
    """[images, channels, rows, columns], from that, from channels last, or from tokens that end in the patches."""
    if maps.ndim == 3:
        side = math.isqrt(maps.shape[1])
        return maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
    return maps if channels in (None, maps.shape[1]) else maps.permute(0, 3, 1, 2)


def random(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    return torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)


def edges(network: Network, images: Tensor, contrasts: Tensor) -> Tensor:
    """Sobel's magnitude."""
    from scipy import ndimage

    grey = images.mean(dim=1).cpu().numpy()
    maps = [torch.from_numpy(ndimage.generic_gradient_magnitude(image, ndimage.sobel)) for image in grey]
    return torch.stack(maps)[:, None].to(images.device)


METHODS: dict[str, Method] = {
    GUIDED: guided,
    "plain gradients": gradients,
    "gradient x input": lambda network, images, contrasts: gradients(network, images, contrasts) * images,
    INTEGRATED: integrated_gradients,
    GRAD_CAM: grad_cam,
    OCCLUSION: occlusion,
}
BASELINES: dict[str, Method] = {"random": random, "edges": edges}


def attribute(method: str, network: Network, images: Tensor, targets: Tensor, signed: bool = False) -> Tensor:
    """Maps of any number of images. `targets` are contrasts, or classes, which stand for their `centred` logits."""
    if method in BASELINES:
        return BASELINES[method](network, images, targets)
    contrasts = centred(targets, network.n_classes) if targets.ndim == 1 else targets
    draw = partial(grad_cam, signed=signed) if method == GRAD_CAM else METHODS[method]
    size = 32 if max(images.shape[2:]) <= SMALL else 4
    with differentiating(network):
        batches = zip(images.split(size), contrasts.to(images.device).split(size), strict=True)
        return torch.cat([draw(network, x.detach().clone(), w.clone()).detach() for x, w in batches])


def saliency(network: Network, images: Tensor, contrasts: Tensor, method: str | None = None) -> tuple[Tensor, str]:
    """The maps, and the name of their method. docs/results.md has the measurements behind the default."""
    if method is not None:
        return attribute(method := named(method), network, images, contrasts, signed=True), method
    if any(isinstance(layer, MaxMinConv2d) for layer in network.modules()):  # most of its gradients are zero
        return saliency(network, images, contrasts, OCCLUSION)
    if max(images.shape[2:]) > SMALL and hasattr(network.features.base, "feature_info"):
        try:
            return saliency(network, images, contrasts, GRAD_CAM)
        except NoFeatureMaps:
            pass
    return saliency(network, images, contrasts, INTEGRATED)


def named(method: str) -> str:
    """The method that is meant, in any case, with spaces, hyphens or underscores, and cut short if that is clear."""
    typed, *names = (re.sub(r"[-_ ]", "", str(name).lower()) for name in (method, *METHODS))
    if len(meant := [full for full, name in zip(METHODS, names, strict=True) if name.startswith(typed)]) != 1:
        checks.one_of("method", method, METHODS)
    return meant[0]
