from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import dcnfis_lib as dc
from dcnfis_lib import maxmin
from dcnfis_lib.backbones import Threshold
from dcnfis_lib.experiments.notebook import definitions
from dcnfis_lib.network import Network

frnn = definitions("08_frnn")


def literal(layer, x):
    windows = nn.functional.unfold(x, layer.weight.shape[2:], padding=layer.padding, stride=layer.stride)[:, None]
    weights = layer.weight.flatten(1)[..., None]
    return torch.where(windows < weights, windows, weights).max(dim=2).values


@pytest.fixture(params=["compiled", "portable"])
def path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(maxmin, "_compiles", lambda *_: False)


def assert_literal(layer, x):
    ours, expected = layer(x).flatten(2), literal(layer, x)
    assert torch.equal(ours, expected)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, layer.weight], upstream) for y in (ours, expected)))


@pytest.mark.parametrize("window, stride, padding", [(3, 1, 0), (3, 2, 1), ((2, 3), (2, 4), (0, 2)), (3, (1, 2), 1)])
@pytest.mark.parametrize("seed", range(5))
def test_values_and_gradients_equal_the_literal_form_even_with_ties(path, window, stride, padding, seed):
    torch.manual_seed(seed)
    batch, channels, filters, height, width = (torch.randint(5, (5,)) + torch.tensor([1, 1, 1, 3, 3])).tolist()
    layer = dc.MaxMinConv2d(channels, filters, window, stride, padding)
    x = torch.randn(batch, channels, height, width)
    if seed:  # quarters, so that taps tie with each other and inputs with weights
        x, layer.weight.data = (x * 4).round().clamp(0, 4) / 4, (layer.weight.data * 4).round() / 4
    assert_literal(layer, x.to(memory_format=torch.channels_last).requires_grad_())


def test_the_rule_for_ties(path):
    layer, x = dc.MaxMinConv2d(1, 1, 3), torch.zeros(1, 1, 3, 3, requires_grad=True)
    first = torch.eye(9)[0]
    for weight, to_input in (0.5, True), (0.0, False):
        layer.weight.data.fill_(weight)
        by_x, by_weight = (g.flatten() for g in torch.autograd.grad(layer(x).sum(), [x, layer.weight]))
        assert torch.equal(by_x, first * to_input) and torch.equal(by_weight, first * (not to_input))


def test_threads_share_the_batch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_literal(dc.MaxMinConv2d(2, 3, 3), torch.rand(7, 2, 6, 6, requires_grad=True))


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    device = torch.accelerator.current_accelerator()
    assert_literal(dc.MaxMinConv2d(3, 4, 3, 2, 1).to(device), torch.rand(5, 3, 9, 9, device=device).requires_grad_())


def test_the_backward_pass_keeps_only_its_inputs_and_one_index_for_each_output(path):
    layer, x, saved = dc.MaxMinConv2d(8, 16, 3), torch.rand(4, 8, 12, 12), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        y = layer(x)
    assert saved == [x.numel(), layer.weight.numel(), y.numel()]


def test_nan_half_precision_and_bad_input():
    layer, x = dc.MaxMinConv2d(1, 2, 3), torch.rand(1, 5, 5)
    x[0, 0, 0] = torch.nan
    assert layer(x).isnan().sum() == 2
    assert layer(torch.rand(0, 1, 5, 5)).shape == (0, 2, 3, 3)
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    for bad, message in (torch.rand(1, 2, 5, 5), "takes floats"), (torch.rand(1, 1, 2, 5), "does not fit"):
        with pytest.raises(ValueError, match=message):
            layer(bad)


@pytest.mark.parametrize("constraint", ["rescale", "clip"])
def test_constraints(constraint):
    layer = dc.MaxMinConv2d(2, 3, 3, constraint=constraint)
    layer.weight.data.normal_()[2] = 1.5
    before = layer.weight.detach().numpy().copy()
    layer.constrain()
    expected = [(w - w.min()) / np.ptp(w) if constraint == "rescale" else w.clip(0, 1) for w in before[:2]]
    np.testing.assert_allclose(layer.weight.detach(), [*expected, np.ones_like(before[2])], atol=1e-6)


def test_threshold():
    assert Threshold()(torch.tensor([0.2, 0.5, 0.9])).tolist() == pytest.approx([0.03, 0.5, 0.9])


@pytest.mark.parametrize(
    "backbone, shape, count",
    [
        ("maxmin", (1, 28, 28), 54_162),
        ("maxmin-2l", (1, 28, 28), 93_394),
        ("maxmin", (3, 32, 32), 72_226),
        ("maxmin-2l", (3, 32, 32), 126_818),
    ],
)
def test_parameters_are_the_authors(backbone, shape, count):
    assert sum(p.numel() for p in Network(backbone, "dense", shape, 10, standardise=True).parameters()) == count


@pytest.mark.parametrize("profile", ["short", "paper"])
def test_training_applies_eq_1_and_learns(small, profile):
    settings = replace(frnn.recipe(profile, "mnist", "maxmin-2l"), epochs=2)
    model = dc.train(small, settings, "cpu", verbose=False)
    for trained, start in zip(
        model.network.features.backbone[:2], settings.network(small).features.backbone, strict=False
    ):
        assert not torch.equal(trained.weight, start.weight)
        assert (trained.weight.amin((1, 2, 3)) == 0).all() and (trained.weight.amax((1, 2, 3)) == 1).all()
    assert model.record.accuracy > 0.4


def test_the_linear_layer_can_absorb_the_standardisation(small):
    model = dc.fit(small, "maxmin", "dense", epochs=1, device="cpu", verbose=False)
    base, linear, plain = (
        model.network.features.backbone,
        model.head.layers[0],
        Network("maxmin", "dense", (1, 28, 28), 10),
    )
    mean, std = (
        value.repeat_interleave(26 * 26) for value in (base[1].running_mean, (base[1].running_var + 1e-5).sqrt())
    )
    plain.features.backbone[0].weight.data = base[0].weight.data
    plain.head.layers[0].weight.data = linear.weight / std
    plain.head.layers[0].bias.data = linear.bias - linear.weight @ (mean / std)
    images = model.pixels(small.test)
    torch.testing.assert_close(plain(images), model.network(images), atol=1e-3, rtol=0)
