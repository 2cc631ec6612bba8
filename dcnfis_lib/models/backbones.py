"""Backbones by name: the papers' small networks, Xception, and every timm model."""

import difflib
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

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


def is_stored(name: str) -> bool:
    """Whether it names a folder or a repository of the Hugging Face Hub, and not an architecture."""
    return str(name).startswith(("hf-hub:", "hf_hub:", "local-dir:"))


class Description(NamedTuple):
    name: str  # of the timm architecture
    arguments: dict[str, Any]  # that it is built with
    config: dict[str, Any]  # the preprocessing that it expects: input_size, mean, std, crop_pct and so on


@cache
def described(name: str) -> Description:
    import timm

    if is_stored(name):
        source, place = timm.models.parse_model_name(name)
        hub = timm.models._hub
        with _fetching(name, place if source == "hf-hub" else None):
            read = hub.load_model_config_from_hf if source == "hf-hub" else hub.load_model_config_from_path
            config, architecture, arguments = read(place)
        return Description(architecture, arguments, timm.models.PretrainedCfg().to_dict() | config)
    full = ALIASES.get(name, name)
    if not isinstance(full, str) or not timm.is_model(full):
        close = difflib.get_close_matches(str(name).lower(), [*SMALL, *ALIASES, *timm.list_models()])
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(f"Unknown backbone {name!r}.{hint} Valid: {', '.join([*SMALL, *ALIASES])} or a timm model.")
    try:
        return Description(full, {}, (timm.models.get_pretrained_cfg(full) or timm.models.PretrainedCfg()).to_dict())
    except RuntimeError as error:
        raise ValueError(f"Unknown backbone {name!r}: {error}") from error


def build(
    name: str,
    shape: tuple[int, int, int],
    pretrained: bool = False,
    weights: bool = True,
    arguments: dict[str, Any] | None = None,
) -> nn.Module:
    """A base for images of `shape` (channels, height, width), without its classifier.

    timm builds some models differently when they are `pretrained`, so it is told that even without `weights`.
    """
    if name in SMALL:
        return SMALL[name](*shape)
    import timm

    options: dict[str, Any] = (
        {"in_chans": shape[0]} | (arguments or described(name).arguments) | {"pretrained": pretrained, "num_classes": 0}
    )
    if described(name).config["fixed_input_size"] or "img_size" in options:
        options["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    source: AbstractContextManager = patch.object(timm.models._builder, "load_pretrained")
    if pretrained and weights:
        source = _fetching(name, None if name.startswith("local-dir:") else described(name).config.get("hf_hub_id"))
    try:
        with source:
            return timm.create_model(ALIASES.get(name, name), **options)
    except (TypeError, AssertionError, RuntimeError) as error:
        raise ValueError(f"timm cannot build {name} for {shape[1]}x{shape[2]} images: {error!r}") from error


@contextmanager
def _fetching(name: str, repository: str | None) -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(before or 60)  # torch.hub would wait for ever
    try:
        if repository:
            _reach(*repository.split("@"))
        yield
    except (TypeError, AssertionError):
        raise
    except Exception as error:  # the download's clients raise errors of several unrelated families
        raise OSError(
            f"The pretrained weights of {name} could not be had ({type(error).__name__}: {error}). Run once with "
            "access to huggingface.co, or copy the model's files to a folder and pass backbone='local-dir:FOLDER'. Or "
            "choose another backbone, or pass pretrained=False to start from random weights."
        ) from error
    finally:
        socket.setdefaulttimeout(before)


def _reach(repository: str, revision: str | None = None) -> None:
    """Raise if it is not cached and the Hub does not answer, where the Hub's client would retry for twelve minutes."""
    import huggingface_hub as hub

    names = "model.safetensors", "pytorch_model.bin", "open_clip_model.safetensors", "open_clip_pytorch_model.bin"
    if not any(isinstance(hub.try_to_load_from_cache(repository, name, revision=revision), str) for name in names):
        with suppress(hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError, hub.errors.OfflineModeIsEnabled):
            url = hub.hf_hub_url(repository, names[0], revision=revision)
            hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
