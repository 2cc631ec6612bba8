"""Training speed: the fuzzy head against the dense one, and our loop against a plain one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from dcnfis_lib import Settings, backbones, load_data
from dcnfis_lib.backbones import Conv, GlobalAverage
from dcnfis_lib.data.batches import Images
from dcnfis_lib.data.dataset import Split
from dcnfis_lib.files import cores
from dcnfis_lib.network import Head
from dcnfis_lib.training.optimisers import Muon

from .measuring import epoch_of, medians, seconds, verdict

BATCH = 128


def step(device: torch.device) -> Iterator[str]:
    dense, fuzzy = medians([_ours("resnet29", "dense", BATCH, device), _ours("resnet29", "fuzzy", BATCH, device)], 30)
    change = fuzzy / dense - 1
    times = f"dense {dense * 1e3:.0f} ms, fuzzy {fuzzy * 1e3:.0f} ms"
    yield f"ResNet29 {times}: {change:+.1%} (target 3%: {verdict(change <= 0.03)})"


def savings(device: torch.device) -> Iterator[str]:
    """What each of ResNet29's two optimisations saves. One that saves under 5% should be deleted."""
    if device.type != "cpu":
        yield "measured only on a CPU, where Winograd's algorithm runs"
        return

    def with_bias_gradient(conv: Conv, x: Tensor) -> Tensor:
        if conv.kernel_size == (3, 3) and conv.stride == (1, 1) and backbones.winograd_pays(x):
            return backbones.winograd(x, conv.weight).add_(conv.get_parameter("bias")[:, None, None])
        return nn.Conv2d.forward(conv, x)

    epoch = _ours("resnet29", "fuzzy", 2 * BATCH, device, precision="fp32")
    undone: dict[str, Any] = {
        "Winograd's algorithm": patch.object(backbones, "winograd_pays", lambda x: False),
        "skipping the biases' gradients": patch.object(Conv, "forward", with_bias_gradient),
    }
    ours, *others = medians([epoch, *(change(lambda: epoch()) for change in undone.values())], rounds=40)
    for name, time in zip(undone, others, strict=True):
        yield f"without {name}, a step takes {time / ours - 1:+.1%} (target 5%: {verdict(time >= 1.05 * ours)})"


def _deep(device: torch.device) -> dict[str, int]:
    """Backbones, and the steps in an epoch of each."""
    return {"resnet29": 4} if device.type == "cpu" else {"resnet29": 64, "wrn-28-10": 32, "resnet164": 16}


def throughput(device: torch.device) -> Iterator[str]:
    for backbone, steps in ({"lenet": 64} | _deep(device)).items():
        loops: list[Callable] = [_ours, partial(_ours, optimiser="muon"), _plain]
        loops += [_replayed] * (device.type == "cuda")
        times = medians([loop(backbone, "fuzzy", steps * BATCH, device) for loop in loops], rounds=5)
        ours, muon, plain, *replayed = (steps * BATCH / time for time in times)
        speeds = f"{ours:,.0f} images/s, plain loop {plain:,.0f}"
        yield f"{backbone} {speeds}: {ours / plain:.2f} times (target 2: {verdict(ours >= 2 * plain)})"
        yield f"{backbone} with Muon, as the short recipes train: {muon:,.0f} images/s, {muon / plain:.2f} times"
        for rate in replayed:
            yield f"{backbone} with DCNFIS_GRAPHS=1: {rate:,.0f} images/s, {rate / plain:.2f} times"


def compiled(device: torch.device) -> Iterator[str]:
    """Whether DCNFIS_COMPILE=1 pays on this machine."""
    for backbone, steps in _deep(device).items():
        loop = partial(_ours, backbone, "fuzzy", steps * BATCH, device)
        with patch.dict(os.environ, DCNFIS_COMPILE="1"):
            epoch = loop()
        first, (fast, usual) = seconds(epoch), medians([epoch, loop()], rounds=5)
        speed = f"{steps * BATCH / fast:,.0f} images/s, {usual / fast:.2f} times as fast"
        yield f"{backbone} {speed}, after a first epoch of {first:.0f} s"


def operations(device: torch.device) -> Iterator[str]:
    """What a GPU's queue would be given. It is counted on the CPU, so it needs none."""
    backbone = backbones.resnet_v2(3, 164).to(memory_format=torch.channels_last)
    optimiser = Muon([one for one in backbone.parameters() if one.ndim > 1], 1e-3, 0.1)
    counts: list[int] = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            counts[-1] += not operation.is_view
            return operation(*args, **kwargs or {})

    for work in [lambda: backbone(torch.rand(2, 3, 32, 32)).sum().backward(), optimiser.step, optimiser.step]:
        counts.append(0)
        with Counting():
            work()
    yield f"ResNet164: {counts[0]:,} operations forward and backward, and {counts[2]:,} in Muon, not counting views"


def _ours(backbone: str, head: Head, images: int, device: torch.device, **changes: Any) -> Callable[[], object]:
    """An epoch of the library's loop, with Adam, flips and shifts of two pixels."""
    data = load_data()
    settings = Settings(backbone=backbone, head=head, batch_size=BATCH, optimiser="adam", flip=True, shift=0.07)
    settings = replace(settings, **changes)
    split = Images(data.train, settings.format(data), device), torch.arange(images)
    return epoch_of(settings.network(data), settings, split, device)


_replayed = patch.dict(os.environ, DCNFIS_GRAPHS="1")(_ours)


def _plain(backbone: str, head: Head, images: int, device: torch.device) -> Callable[[], object]:
    """The same work as a tutorial would write it: stock layers, a DataLoader, per-image transforms.

    It has mixed precision wherever our loop has. On a GPU it always has, with pinned memory and workers.
    """
    data = load_data()
    ours = (settings := Settings(backbone=backbone, head=head)).network(data)
    network = nn.Sequential(_stock(ours.features.backbone), ours.head).to(device)
    fed: dict = (
        {"num_workers": min(cores(), 8), "persistent_workers": True, "pin_memory": True}
        if (gpu := device.type == "cuda")
        else {}
    )
    loader = DataLoader(_Transformed(data.train.take(slice(images))), BATCH, shuffle=True, **fed)
    optimiser, mixed = torch.optim.Adam(network.parameters()), gpu or settings.precision_on(device) == "bf16"

    def epoch() -> None:
        for inputs, labels in loader:
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                logits = network(inputs.to(device, non_blocking=gpu))
            nn.functional.cross_entropy(logits, labels.to(device, non_blocking=gpu)).backward()
            optimiser.step()

    return epoch


def _stock(module: nn.Module) -> nn.Module:
    if isinstance(module, Conv):
        side, stride = module.kernel_size[0], module.stride[0]
        return nn.Conv2d(module.in_channels, module.out_channels, side, stride, side // 2, bias=module.bias is not None)
    if isinstance(module, GlobalAverage):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for name, child in module.named_children():
        setattr(module, name, _stock(child))
    return module


class _Transformed(Dataset):
    def __init__(self, split: Split) -> None:
        assert split.pixels is not None
        self.pixels, self.labels = split.pixels[..., 0], split.labels
        augment = [transforms.RandomCrop(28, padding=2, padding_mode="edge"), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(0.29, 0.35)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]
