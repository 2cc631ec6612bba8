"""Backbones by name: the papers' small networks, Xception, and every timm model."""

import difflib
from collections.abc import Callable
from typing import Any

from torch import nn

from . import convnets, frnn

# name: (channels, height, width) -> base
SMALL: dict[str, Callable[[int, int, int], nn.Module]] = {
    "lenet": convnets.lenet,
    "resnet20": lambda channels, *_: convnets.resnet_v2(channels, 20),
    "resnet29": lambda channels, *_: convnets.resnet_v2(channels, 29),
    "resnet164": lambda channels, *_: convnets.resnet_v2(channels, 164),
    "wrn-28-10": lambda channels, *_: convnets.wide_resnet(channels, 28, 10),
    "wrn-28-12": lambda channels, *_: convnets.wide_resnet(channels, 28, 12),
} | frnn.BASES
ALIASES = {"xception": "legacy_xception"}
MIN_SIDE = 16  # the least that LeNet's two convolutions and poolings leave a pixel of


def is_pooled(name: str) -> bool:
    """Whether its features are averages over whole maps."""
    return name not in ("lenet", *frnn.BASES)


def timm_config(name: str) -> dict[str, Any]:
    """The preprocessing that a timm model expects: input_size, mean, std, crop_pct and interpolation."""
    import timm

    full = ALIASES.get(name, name)
    if not isinstance(full, str) or not timm.is_model(full):
        close = difflib.get_close_matches(str(name).lower(), [*SMALL, *ALIASES, *timm.list_models()])
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(f"Unknown backbone {name!r}.{hint} Valid: {', '.join([*SMALL, *ALIASES])} or a timm model.")
    return (timm.models.get_pretrained_cfg(full) or timm.models.PretrainedCfg()).to_dict()


def build(name: str, shape: tuple[int, int, int], pretrained: bool = False) -> nn.Module:
    """A base for images of `shape` (channels, height, width), without its classifier."""
    if name in SMALL:
        return SMALL[name](*shape)
    import timm

    config = timm_config(name)
    sized: dict[str, Any] = {"img_size": shape[1:]} if config["fixed_input_size"] else {}
    try:
        return timm.create_model(ALIASES.get(name, name), pretrained=pretrained, num_classes=0, **sized)
    except Exception as error:  # the hub's client raises errors of several unrelated families
        if not pretrained:
            raise
        raise OSError(
            f"The pretrained weights of {name} could not be had ({type(error).__name__}: {error}). Run once with "
            "access to huggingface.co, choose another backbone, or pass pretrained=False to start from random weights."
        ) from error
