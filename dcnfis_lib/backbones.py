"""The networks that map images [batch, channels, height, width] to features: the papers' own, and timm's by name."""

import copy
import difflib
import inspect
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeGuard
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from .heads import glorot
from .maxmin import MaxMinConv2d

POINTS = (
    0,
    1,
    -1,
    2,
    -2,
    0.5,
    -0.5,
    -0.25,
)  # of Winograd's algorithm, and infinity; small and reciprocal points round least
TILES = {7: 7, 14: 7, 8: 4, 16: 4}  # side of the feature map: side of a tile. Larger maps gain nothing.


def lenet(channels: int, height: int, width: int) -> nn.Module:
    """LeNet-5 up to its 120 units."""
    rows, columns = (height - 12) // 4, (width - 12) // 4
    backbone = nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * rows * columns, 120), nn.ReLU()),
    )
    glorot(backbone)
    return backbone


def resnet_v2(channels: int, depth: int) -> nn.Module:
    """Pre-activation bottlenecks (He et al., 2016) at the widths that the DCNFIS authors used; depth is 9n + 2."""
    layers: list[nn.Module] = [Conv(channels, 16, 3), *_activation(16)]
    width = 16
    for inner, outer, stride in (16, 64, 1), (64, 128, 2), (128, 256, 2):
        for block in range((depth - 2) // 9):
            step = stride if block == 0 else 1
            branch = nn.Sequential(
                *(_activation(width) if width > 16 else []),  # the stem has just activated the first block's input
                Conv(width, inner, 1, step),
                *_activation(inner),
                Conv(inner, inner, 3),
                *_activation(inner),
                Conv(inner, outer, 1),
            )
            layers.append(Residual(branch, Conv(width, outer, 1, step) if block == 0 else nn.Identity()))
            width = outer
    return _pooled(layers, width)


def wide_resnet(channels: int, depth: int, widen: int) -> nn.Module:
    """WRN-depth-widen (Zagoruyko and Komodakis, 2016), without dropout; depth is 6n + 4."""
    layers: list[nn.Module] = [Conv(channels, 16, 3, bias=False)]
    width = 16
    for outer, stride in (16 * widen, 1), (32 * widen, 2), (64 * widen, 2):
        for block in range((depth - 4) // 6):
            first = Conv(width, outer, 3, stride if block == 0 else 1, bias=False)
            branch = [first, *_activation(outer), Conv(outer, outer, 3, bias=False)]
            if block == 0:  # the projection shares the block's activation
                projection = Conv(width, outer, 1, stride, bias=False)
                layers += [*_activation(width), Residual(nn.Sequential(*branch), projection)]
            else:
                layers.append(Residual(nn.Sequential(*_activation(width), *branch), nn.Identity()))
            width = outer
    return _pooled(layers, width)


class Conv(nn.Conv2d):
    """A same-size convolution whose output only ever reaches batch norm. Evaluation is nn.Conv2d's own.

    In training, batch norm subtracts the bias again, so its gradient is zero and is not computed.
    """

    def __init__(self, in_channels: int, out_channels: int, side: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, side, stride, padding=side // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        bias = None if self.bias is None else self.bias.detach()
        if self.kernel_size == (3, 3) and self.stride == (1, 1) and winograd_pays(x):
            y = winograd(x, self.weight)
            return y if bias is None else y.add_(bias[:, None, None])
        return self._conv_forward(x, self.weight, bias)


def winograd_pays(x: Tensor) -> bool:
    """Whether `winograd` beats the direct convolution on this input."""
    plain_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain_cpu and x.shape[1] >= 64 and x.shape[2] == x.shape[3] and x.shape[2] in TILES


def winograd(x: Tensor, weight: Tensor) -> Tensor:
    """conv2d(x, weight, padding=1) by Winograd's algorithm, which is faster where float32 arithmetic is the limit.

    It evaluates a tile and a kernel as polynomials at a few points, multiplies there, and interpolates back: 81
    products for a 7x7 tile instead of 441. Every step is a matrix product, so autograd supplies the backward pass.
    The relative error is about 5e-5, a hundredth of bfloat16's.
    """
    batch, channels, side, _ = x.shape
    to_points, kernel_to_points, from_points = (torch.from_numpy(matrix) for matrix in _transforms(side))
    lines, groups = len(to_points), len(kernel_to_points)  # a group is one point in one row of tiles
    v = to_points @ x.permute(2, 3, 0, 1).reshape(side, -1)  # down the columns
    v = to_points.expand(lines, -1, -1) @ v.view(lines, side, -1)  # along the rows
    u = kernel_to_points @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    y = v.view(groups, -1, channels) @ u.view(groups, channels, -1)  # [groups, tiles in a row * batch, out]
    y = from_points @ (from_points.expand(lines, -1, -1) @ y.view(lines, lines, -1)).view(lines, -1)
    return y.view(side, side, batch, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
def _transforms(side: int) -> list[np.ndarray]:
    """The three transforms along one axis, with the tiling and the zero padding folded in."""
    tile = TILES[side]
    n, tiles = tile + 2, side // tile

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[: n - 1], terms, increasing=True), np.eye(terms)[-1]])

    to_points, from_points = np.zeros((n, tiles, side + 2)), np.zeros((side, n, tiles))
    for t in range(tiles):
        to_points[:, t, t * tile : t * tile + n] = np.linalg.inv(evaluate(n)).T
        from_points[t * tile : (t + 1) * tile, :, t] = evaluate(tile).T
    kernel_to_points = np.kron(evaluate(3).repeat(tiles, axis=0), evaluate(3))  # repeating spares a transposition
    matrices = to_points[..., 1:-1].reshape(-1, side), kernel_to_points, from_points.reshape(side, -1)
    return [np.ascontiguousarray(matrix, dtype=np.float32) for matrix in matrices]


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x))


class GlobalAverage(nn.Module):
    """Unlike nn.AdaptiveAvgPool2d, this hands back a channels-last gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def _activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _pooled(layers: list[nn.Module], width: int) -> nn.Module:
    backbone = nn.Sequential(*layers, *_activation(width), GlobalAverage())
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return backbone


class Threshold(nn.Module):
    """Passes memberships of 0.5 or more, and scales the rest by 0.15."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x >= 0.5).to(x.dtype).clamp_(min=0.15)


class StandardisedFlatten(nn.BatchNorm2d):
    """Gives each map zero mean and unit variance, which lets the linear layer learn several times as fast.

    It has no parameters, and once trained is a fixed scale and shift that the linear layer could absorb. So it changes
    the path of training, and not what the network can compute.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__(len(list(backbone.parameters())[-1]), affine=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).flatten(1)


def maxmin(maps: list[int], constraint: str, threshold: bool, channels: int, *_: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip([channels, *maps], maps, strict=False):
        layers += [MaxMinConv2d(before, after, 3, constraint=constraint), *[Threshold()] * threshold]
    return nn.Sequential(*layers, nn.Flatten())


def convolution(relu: bool, channels: int, *_: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, 8, 3, bias=False), *[nn.ReLU()] * relu, nn.Flatten())


FRNN: dict[str, Callable[[int, int, int], nn.Module]] = {
    "conv2d": partial(convolution, False),
    "conv2d-relu": partial(convolution, True),
} | {
    f"maxmin{layers}{clip}{threshold}": partial(maxmin, maps, "clip" if clip else "rescale", bool(threshold))
    for layers, maps in {"": [8], "-2l": [8, 16]}.items()
    for threshold in ("", "-threshold")
    for clip in ("", "-clip")
}
# name: (channels, height, width) -> backbone
SMALL: dict[str, Callable[[int, int, int], nn.Module]] = {
    "lenet": lenet,
    "resnet20": lambda channels, *_: resnet_v2(channels, 20),
    "resnet29": lambda channels, *_: resnet_v2(channels, 29),
    "resnet164": lambda channels, *_: resnet_v2(channels, 164),
    "wrn-28-10": lambda channels, *_: wide_resnet(channels, 28, 10),
    "wrn-28-12": lambda channels, *_: wide_resnet(channels, 28, 12),
} | FRNN
ALIASES = {"xception": "legacy_xception"}
MIN_SIDE = 16  # the least that LeNet's two convolutions and poolings leave a pixel of


Backbone = str | Callable[..., Any]  # a name, or the user's own module or function that makes one
OWN = "own:"  # begins the name under which a user's own backbone or head is recorded


def is_own(part: object) -> bool:
    return not isinstance(part, str) or part.startswith(OWN)


def is_timm(backbone: Backbone) -> TypeGuard[str]:
    return not is_own(backbone) and backbone not in SMALL


def is_pooled(backbone: Backbone) -> bool:
    """Whether its features are averages over whole maps."""
    return backbone not in ("lenet", *FRNN)


def is_stored(name: Backbone) -> TypeGuard[str]:
    """Whether it names a folder or a repository of the Hugging Face Hub, and not an architecture."""
    return isinstance(name, str) and name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))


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
    if not timm.is_model(full):
        close = difflib.get_close_matches(name.lower(), [*SMALL, *ALIASES, *timm.list_models()])
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(f"Unknown backbone {name!r}.{hint} Valid: {', '.join([*SMALL, *ALIASES])} or a timm model.")
    try:
        return Description(full, {}, (timm.models.get_pretrained_cfg(full) or timm.models.PretrainedCfg()).to_dict())
    except RuntimeError as error:
        raise ValueError(f"Unknown backbone {name!r}: {error}") from error


def build(
    name: Backbone,
    shape: tuple[int, int, int],
    pretrained: bool = False,
    weights: bool = True,
    arguments: dict[str, Any] | None = None,
) -> nn.Module:
    """A backbone for images of `shape` (channels, height, width), without its classifier.

    timm builds some models differently when they are `pretrained`, so it is told that even without `weights`.
    """
    if not isinstance(name, str):
        return _own(name, shape)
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


def _own(backbone: Callable[..., Any], shape: tuple[int, int, int]) -> nn.Module:
    if isinstance(backbone, nn.Module):
        return made_by(lambda: backbone)
    for arguments in (), shape:
        try:
            inspect.signature(backbone).bind(*arguments)
        except TypeError:
            continue
        return made_by(partial(backbone, *arguments))
    raise ValueError("A backbone's function must return an nn.Module, given nothing or (channels, height, width).")


def made_by(make: Callable[[], object]) -> nn.Module:
    """The module that a user's function makes. It is copied if it has parts that the user, or another model, holds."""
    module, again = make(), make()
    if not (isinstance(module, nn.Module) and isinstance(again, nn.Module)):
        raise ValueError(f"Your function must return an nn.Module, not {type(module).__name__}.")
    if module is not again and set(module.parameters()).isdisjoint(again.parameters()):
        return module.cpu()
    outputs = [one for part in module.modules() for one in vars(part).values() if getattr(one, "grad_fn", None)]
    return copy.deepcopy(module, {id(one): one.detach() for one in outputs}).cpu()  # deepcopy refuses those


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
            f"The pretrained weights of {name} could not be read ({type(error).__name__}: {error}). Run once with "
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
