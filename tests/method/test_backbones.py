import copy

import pytest
import timm
import torch
from torch import nn

from dcnfis_lib import backbones
from dcnfis_lib.network import Network


def count(backbone, head, shape, classes):
    with torch.device("meta"):
        return sum(p.numel() for p in Network(backbone, head, shape, classes).parameters() if p.requires_grad)


@pytest.mark.parametrize(
    "backbone, shape, classes, dense, fuzzy",
    [
        ("lenet", (1, 28, 28), 10, 44_426, 37_022),
        ("lenet", (3, 32, 32), 10, 62_006, 54_602),
        ("resnet20", (1, 28, 28), 10, 570_314, 575_434),
        ("resnet29", (1, 28, 28), 10, 843_498, 848_618),
        ("resnet164", (3, 32, 32), 10, 4_941_546, 4_946_666),
        ("xception", (3, 299, 299), 1000, 22_855_952, 26_951_952),
    ],
)
def test_parameter_counts_are_the_authors(backbone, shape, classes, dense, fuzzy):
    assert (count(backbone, "dense", shape, classes), count(backbone, "fuzzy", shape, classes)) == (dense, fuzzy)


@pytest.mark.parametrize("backbone, millions", [("wrn-28-10", 36.5), ("wrn-28-12", 52.5)])
def test_wide_resnets_have_zagoruykos_sizes(backbone, millions):
    assert round(count(backbone, "dense", (3, 32, 32), 10) / 1e6, 1) == millions


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_050", "vit_tiny_patch16_224"])
def test_timm_models_by_name(backbone):
    assert Network(backbone, "fuzzy", (3, 32, 32), 4)(torch.rand(2, 3, 32, 32)).shape == (2, 4)


def test_unknown_backbone_gets_a_hint():
    with pytest.raises(ValueError, match="Did you mean lenet"):
        backbones.build("LeNet5", (1, 28, 28))


def test_missing_weights_stop_with_what_to_do(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", offline)
    with pytest.raises(OSError, match="could not be read.*no network.*pretrained=False"):
        backbones.build("resnet18", (3, 32, 32), pretrained=True)


@pytest.mark.parametrize("side", backbones.TILES)
def test_winograd_equals_conv2d(side):
    x, weight = torch.randn(3, 64, side, side, requires_grad=True), torch.randn(5, 64, 3, 3, requires_grad=True)
    upstream, results = torch.randn(3, 5, side, side), []
    for y in backbones.winograd(x, weight), nn.functional.conv2d(x.double(), weight.double(), padding=1).float():
        results.append([y, *torch.autograd.grad(y, [x, weight], upstream)])
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def test_the_bias_gradients_that_training_skips_are_zero(monkeypatch):
    ours = backbones.resnet_v2(1, 20).double()
    stock, x = copy.deepcopy(ours), torch.rand(4, 1, 12, 12, dtype=torch.float64)
    ours(x).square().sum().backward()
    monkeypatch.setattr(backbones.Conv, "forward", nn.Conv2d.forward)
    stock(x).square().sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(torch.zeros_like(mine) if mine.grad is None else mine.grad, theirs.grad)
