"""The saliency methods that section III-C chooses between, and two baselines that know nothing of the network."""

from collections.abc import Callable

import torch
from scipy import ndimage
from torch import Tensor, nn

from ..models.network import Network
from .saliency import GUIDED, INTEGRATED, Centred, differentiating, guided_backprop, integrated_gradients

Method = Callable[[Network, Tensor, Tensor], Tensor]  # (network, images, targets) -> [images, channels or 1, h, w]
PATCH = 4  # pixels a side that occlusion blacks out at a time


def gradients(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    with differentiating(network):
        images = images.detach().clone().requires_grad_()
        return torch.autograd.grad(Centred(network)(images).gather(1, targets[:, None]).sum(), images)[0]


def grad_cam(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    """On the last feature maps of a ResNet, WRN or FRNN base, rectified and enlarged."""
    from captum.attr import LayerGradCam

    with differentiating(network):
        method = LayerGradCam(Centred(network), list(network.features.base.children())[-2])
        maps = method.attribute(images.detach().clone().requires_grad_(), targets, relu_attributions=True)
    return nn.functional.interpolate(maps.detach(), images.shape[2:], mode="bilinear")


def occlusion(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    from captum.attr import Occlusion

    patch = images.shape[1], PATCH, PATCH
    with differentiating(network), torch.no_grad():
        return Occlusion(Centred(network)).attribute(images, patch, patch, target=targets)


def random(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    return torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)


def edges(network: Network, images: Tensor, targets: Tensor) -> Tensor:
    """Sobel's magnitude."""
    grey = images.mean(dim=1).cpu().numpy()
    maps = [torch.from_numpy(ndimage.generic_gradient_magnitude(image, ndimage.sobel)) for image in grey]
    return torch.stack(maps)[:, None].to(images.device)


METHODS: dict[str, Method] = {
    GUIDED: lambda network, images, targets: guided_backprop(Centred(network), images, targets),
    "plain gradients": gradients,
    "gradient x input": lambda network, images, targets: gradients(network, images, targets) * images,
    INTEGRATED: lambda network, images, targets: integrated_gradients(Centred(network), images, targets),
    "Grad-CAM": grad_cam,
    "occlusion": occlusion,
}
BASELINES: dict[str, Method] = {"random": random, "edges": edges}


def attribute(method: str, network: Network, images: Tensor, targets: Tensor) -> Tensor:
    """Maps of any number of images, a batch at a time. All start from the target's logit less the mean logit."""
    if method in BASELINES:
        return BASELINES[method](network, images, targets)
    batches = zip(images.split(32), targets.split(32), strict=True)
    return torch.cat([METHODS[method](network, *batch) for batch in batches])
