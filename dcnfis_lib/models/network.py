"""A whole classifier: normalisation, base and head."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .. import checks
from . import backbones, frnn
from .anchored import AnchoredHead
from .heads import DenseHead, FuzzyHead, Head

HEADS = ("dense", "fuzzy", "anchored")


class Extractor(nn.Module):
    """Maps images in [0, 1], shaped [batch, *shape], to features."""

    mean: Tensor
    std: Tensor

    def __init__(self, base: nn.Module, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape[0], 1, 1))
        self.base = base

    def forward(self, images: Tensor) -> Tensor:
        # `to` also restrides one-channel images, which `contiguous` would leave looking channels-first.
        return self.base(((images - self.mean) / self.std).to(memory_format=torch.channels_last))


class Network(nn.Module):
    """Maps images in [0, 1] to logits: `head(features(images))`."""

    def __init__(
        self,
        backbone: str,
        head: str,
        shape: tuple[int, int, int],
        n_classes: int,
        base: nn.Module | None = None,
        rules_per_class: int = 1,
        standardise: bool = False,
    ) -> None:
        super().__init__()
        checks.one_of("head", head, HEADS)
        base = backbones.build(backbone, shape) if base is None else base
        if standardise:
            assert isinstance(base, nn.Sequential)
            base[-1] = frnn.StandardisedFlatten(base)
        self.features = Extractor(base, shape)
        with evaluating(self.features), torch.no_grad():
            try:
                _, self.n_features = self.features(torch.zeros(1, *shape)).shape
            except (RuntimeError, AssertionError, ValueError) as error:
                raise ValueError(
                    f"{backbone} cannot take {shape[1]}x{shape[2]} images; choose another size. ({error})"
                ) from error
        self.n_classes = n_classes
        self.head: Head
        if head == "dense":
            self.head = DenseHead(self.n_features, n_classes, hidden=84 if backbone == "lenet" else 0)
        elif head == "fuzzy":
            self.head = FuzzyHead(self.n_features, n_classes)
        else:
            self.head = AnchoredHead(self.n_features, n_classes, rules_per_class, backbones.is_pooled(backbone))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def tensors(self) -> dict[str, Tensor]:
        """The weights as safetensors needs them: on the CPU, with none sharing memory."""
        state = self.state_dict().items()
        return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which every submodule gets its own mode back."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
