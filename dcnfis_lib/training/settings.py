"""Every choice behind a run, and the untrained network that those choices give."""

from dataclasses import dataclass

import torch

from .. import checks
from ..data.batches import Images
from ..data.dataset import Data
from ..data.images import Format
from ..models import backbones, frnn
from ..models.network import HEADS, Extractor, Network
from .hardware import PRECISIONS, has_fast_bf16
from .loop import seeded
from .recipe import Recipe

NORMALISATIONS = ("standard", "pixel-mean", "none")
LARGEST_NATIVE, DEFAULT_SIDE = 64, 32  # the small backbones take images as they are up to this side, and else resized
MAX_SIDE, MAX_RULES = 2048, 64


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    backbone: str = "lenet"
    head: str = "fuzzy"
    size: int | None = None  # the side that images are resized to; None suits the backbone
    crop: bool = False  # give a timm model its own centre crop, as ImageNet's protocol does, and not the whole image
    normalise: str = "standard"  # a timm model's own, or by each channel's mean and deviation
    pretrained: bool = False
    frozen: bool = False  # train the head alone, on features computed once
    precision: str = "auto"
    rules_per_class: int = 1  # of the anchored head
    standardise: bool = False  # an FRNN base's last maps
    set_aside: int = 0  # training images that are not trained on, and calibrate the flag for unfamiliar images

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("head", self.head, HEADS)
        checks.one_of("normalise", self.normalise, NORMALISATIONS)
        checks.one_of("precision", self.precision, ["auto", *PRECISIONS])
        checks.flag("pretrained", self.pretrained)
        checks.flag("crop", self.crop)
        checks.flag("frozen", self.frozen)
        checks.within("rules_per_class", self.rules_per_class, 1, MAX_RULES, whole=True)
        checks.within("set_aside", self.set_aside, 0, whole=True)
        checks.flag("standardise", self.standardise)
        if self.standardise and self.backbone not in frnn.BASES:
            raise ValueError(f"Only the FRNN paper's backbones take standardise=True, and {self.backbone} is not one.")
        if self.rules_per_class > 1 and self.head != "anchored":
            raise ValueError("Only head='anchored' can have several rules for each class.")
        if self.size is not None:
            checks.within("size", self.size, backbones.MIN_SIDE, MAX_SIDE, whole=True)
        if self.pretrained and self.backbone in backbones.SMALL:
            raise ValueError(f"{self.backbone} has no pretrained weights. Try backbone='resnet18.a1_in1k'.")
        if self.frozen and self.augments:
            raise ValueError("A frozen base sees each image once, so it cannot augment. Pass frozen=False to do so.")

    def precision_on(self, device: torch.device) -> str:
        if self.precision != "auto":
            return self.precision
        small = self.frozen or self.backbone in ["lenet", *frnn.BASES]  # bfloat16 would not repay its conversions
        return "bf16" if has_fast_bf16(device) and not small else "fp32"

    @property
    def architecture(self) -> str:
        """The backbone's name, without the folder or repository that its weights came from."""
        return backbones.described(self.backbone).name if backbones.is_stored(self.backbone) else self.backbone

    def format(self, data: Data) -> Format:
        white = data.train.white
        if self.backbone not in backbones.SMALL:
            config = backbones.described(self.backbone).config
            channels, height, width = config["input_size"]
            small = data.size and max(data.size) <= LARGEST_NATIVE  # such images have no margin to crop
            crop, mode = min(config["crop_pct"], 1) if self.crop and not small else None, config["crop_mode"]
            if crop and mode not in ("center", "squash"):
                raise ValueError(
                    f"{self.backbone} has the crop mode {mode!r}, which is not supported. Pass crop=False."
                )
            squash = bool(crop) and mode == "squash"
            return Format(
                channels, self.size or height, self.size or width, crop, config["interpolation"], squash, white
            )
        if not self.size and data.size and all(backbones.MIN_SIDE <= side <= LARGEST_NATIVE for side in data.size):
            return Format(data.channels, *data.size, white=white)
        return Format(data.channels, self.size or DEFAULT_SIDE, self.size or DEFAULT_SIDE, white=white)

    def network(self, data: Data) -> Network:
        """Seeded. The base is drawn first, so the two heads of one seed start from the same base."""
        return self.build(self.format(data), len(data.classes))

    def build(self, format: Format, classes: int, weights: bool = True, arguments: dict | None = None) -> Network:
        """Without `weights`, a pretrained backbone is built as they need it, but they are not fetched."""
        with seeded(self.seed, torch.device("cpu")):
            base = backbones.build(self.backbone, format.shape, self.pretrained, weights, arguments)
            return Network(
                self.backbone, self.head, format.shape, classes, base, self.rules_per_class, self.standardise
            )

    def calibrate(self, extractor: Extractor, data: Data) -> None:
        """Set the normalisation, from the training split alone."""
        if self.normalise == "none":
            return
        if self.normalise == "standard" and self.backbone not in backbones.SMALL:
            config = backbones.described(self.backbone).config
            mean, std = (torch.tensor(config[name])[:, None, None] for name in ("mean", "std"))
        else:
            plan = torch.from_numpy(data.train.order).split(256)
            moments = torch.zeros(2, *extractor.mean.shape, dtype=torch.float64)
            for images, _ in Images(data.train, self.format(data), torch.device("cpu")).batches(plan):
                moments += torch.stack([images.sum(dim=0), images.square().sum(dim=0)]).double() / len(data.train)
            if self.normalise == "pixel-mean":
                mean, std = moments[0], torch.ones(())
            else:
                mean, square = moments.mean(dim=(2, 3), keepdim=True)
                std = (square - mean**2).clamp(min=1 / 255**2).sqrt()
        extractor.mean.copy_(mean)
        extractor.std.copy_(std)
