"""Table II's rebuilt methods against their formulas, written out one value at a time."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, signal
from torch import nn

from dcnfis_lib import backbones
from dcnfis_lib.experiments import evidence
from dcnfis_lib.experiments.notebook import definitions

methods = definitions("03_fuzzy_methods")


def type_1(x):
    sets = [np.interp(x, *knots) for knots in (([1, 3], [1, 0]), ([1.5, 3, 4.5], [0, 1, 0]), ([3, 4.5], [0, 1]))]
    return np.average(x, weights=max(sets, key=lambda mu: 1 - np.prod(1 - mu)))


def type_2(x):
    x = np.sort(x)
    m1, m2 = (x[1] + x[2]) / 2, x.mean()
    e = abs(x - (m1 + m2) / 2)
    s1, s2 = (e[1] + e[2]) / 2 + 1e-4, e.mean() + 1e-4
    sets = np.array([np.exp(-((x - m) ** 2) / (2 * s**2)) for m, s in ((m1, s1), (m2, s2))])
    dominant = (g := sets.mean(axis=0)) >= sets.max(axis=0).min()
    return np.average(x[dominant], weights=g[dominant]) if dominant.any() else x.mean()


FORMULAS = {
    "type-1": type_1,
    "type-2": type_2,
    "max-type-2": lambda x: 0.2 * x.max() + 0.8 * type_2(x),
    "max-average": lambda x: 0.2 * x.max() + 0.8 * x.mean(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_pooling_follows_its_formula(name, random):
    maps, layer = random.normal(2.5, 2.5, (2, 3, 9, 7)).clip(0, 6), methods.POOLS[name]().double()
    maps[0, 0] = 0
    for alpha in layer.parameters():
        assert alpha.sigmoid() == 0.5
        alpha.data.fill_(np.log(0.2 / 0.8))
    expected = np.zeros((2, 3, 4, 3))
    for image, channel, row, column in np.ndindex(expected.shape):
        window = maps[image, channel, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
        expected[image, channel, row, column] = FORMULAS[name](window.ravel())
    found = layer(x := torch.tensor(maps, requires_grad=True))
    np.testing.assert_allclose(found.detach(), expected, atol=1e-12)
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


def test_type_1_pooling_averages_inputs_up_to_one(random):
    maps = torch.rand(2, 3, 6, 6)
    torch.testing.assert_close(methods.Type1Pool()(maps), nn.AvgPool2d(2)(maps))


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 2, 2)])
def test_the_rectifier_follows_its_formula_and_its_scale_grows_only_in_training(shape, random):
    layer, seen = methods.Type2Rectifier(3, methods.Largest()).double(), random.normal(0, 2, shape)
    layer.a.data[0] = 1.5
    layer(torch.tensor(seen))
    layer(torch.tensor(seen / 2))
    x, s = random.normal(0, 4, shape), abs(seen).max()
    found = layer.eval()(torch.tensor(x))
    for place in np.ndindex(shape):
        a, b = min(layer.a[place[1]].item(), 0.99), (layer.above if x[place] > 0 else layer.below)[place[1]].item()
        t = abs(u := np.clip(x[place] / s, -1, 1))
        assert found[place].item() == pytest.approx(s * u * b * (1 / (a + t - a * t) + (1 - a) / (1 - a * t)) / 2)


def test_the_f_neuron_starts_as_hardtanh_and_interpolates_its_weights(random):
    layer, x = methods.FNeuron(4), torch.randn(50, 4)
    torch.testing.assert_close(layer(x), nn.Hardtanh()(x))
    weights = layer.w.data.normal_().view(4, 14)
    expected = [np.interp(x[:, unit], np.linspace(-1, 1, 14), weights[unit]) for unit in range(4)]
    np.testing.assert_allclose(layer(x).detach().T, expected, atol=1e-5)


def convolve(layer, x, padding, stride):
    x, kernels = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2]), layer.weight.detach().numpy()
    maps = np.array([signal.correlate(x, kernel, "valid")[0, ::stride, ::stride] for kernel in kernels])
    return maps + layer.bias.detach().numpy()[:, None, None]


@pytest.mark.parametrize("pooling, gated", list(itertools.product([False, True], repeat=2)))
def test_a_rule_layer_follows_its_formula(pooling, gated, random):
    layer, x = methods.RuleLayer(2, 5, 3, pooling, gated).double(), random.normal(0, 2, (2, 6, 6))
    padding, stride, gate = int(not pooling), 1 + pooling, 1
    if gated:
        firing = convolve(layer.rules, x, padding, stride).clip(0, 1)
        gate = convolve(layer.gate, firing / (np.linalg.norm(firing, axis=0) + 1e-6), padding, 1)
        gate = np.maximum(gate, 0.2 * gate)
        gate = gate if pooling else signal.correlate(gate, np.full((1, 3, 3), 1 / 9), "valid")
    value, b = convolve(layer.value, x, padding, stride), layer.b.data.normal_().numpy()[:, None, None]
    np.testing.assert_allclose(layer(torch.tensor(x)[None])[0].detach(), gate * np.maximum(value, 0.2 * value) + b)


def test_a_rule_layer_has_a_gradient_where_no_rule_fires():
    layer = methods.RuleLayer(2, 5, 3, pooling=False, gated=True)
    layer.rules.bias.data.zero_()
    layer(torch.zeros(1, 2, 4, 4)).sum().backward()
    assert all(weights.grad.isfinite().all() for weights in layer.parameters())


@pytest.mark.parametrize("method", methods.COMPARED)
def test_every_listed_cell_can_be_built_and_a_control_differs_only_in_its_network(method):
    row, *networks = methods.COMPARED[method]
    for data in evidence.published("table2", "method").loc[row].dropna().index:
        recipes = [methods.recipe("short", data, network) for network in networks]
        shape = (3, 32, 32) if data.startswith("cifar") else (1, 28, 28)
        assert len({replace(one, backbone="lenet") for one in recipes}) == 1
        assert len({one.backbone(*shape)(torch.rand(2, *shape)).shape for one in recipes}) == 1


def test_the_lenet_is_table_is(random):
    ours, theirs = methods.NETWORKS["lenet-relu"](3, 32, 32)[:-2], backbones.lenet(3, 32, 32)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x := torch.randn(2, 3, 32, 32)), theirs(x))


def test_a_network_of_a_notebooks_layers_compiles():
    network, x = nn.Sequential(methods.RuleLayer(3, 4, 5, pooling=False, gated=True)), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))


def test_deep_k_means_memberships_and_weights_come_from_its_objective(random):
    z, centres = torch.randn(1, 4, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64)
    r = (z - centres).norm(dim=1).requires_grad_()
    loss = 1.1 * r**2 / (r + 0.1)
    best = optimize.minimize(
        lambda u: u @ (loss.detach().numpy() + 0.7 * np.log(u)),
        np.full(3, 1 / 3),
        bounds=[(1e-9, 1)] * 3,
        constraints={"type": "eq", "fun": lambda u: u.sum() - 1},
        tol=1e-12,
    )
    u, pull = methods.pulls(z, centres, gamma=0.7)
    np.testing.assert_allclose(u[0], best.x, atol=1e-5)
    torch.testing.assert_close(pull[0], u[0] * torch.autograd.grad(loss.sum(), r)[0] / (2 * r.detach()))


def test_deep_k_means_separates_two_blobs(random):
    labels = np.arange(200) % 2
    x = torch.tensor(random.normal(labels[:, None] - 0.5, 0.1, (200, 6)), dtype=torch.float32)
    u = methods.deep_k_means(x, methods.pretrained(x, epochs=2), 2, gamma=0.01, weight=0.01, epochs=10)
    assert methods.matched(u.argmax(dim=1), labels) == 100


def test_matching_finds_the_best_naming_of_the_clusters(random):
    clusters, labels = random.integers(0, 3, 40), random.integers(0, 4, 40)
    best = max(np.mean(np.array(names)[clusters] == labels) for names in itertools.permutations(range(4)))
    assert methods.matched(clusters, labels) == pytest.approx(100 * best)
