import copy

import pytest
import torch
from captum.attr import GuidedBackprop
from torch import nn

import dcnfis_lib as dc
from dcnfis_lib.experiments.notebook import definitions
from dcnfis_lib.network import Network

deletion_insertion = definitions("05_medoids_and_saliency").deletion_insertion


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def perceptron(*activations):
    layers = [layer for activation in activations for layer in (nn.Linear(6, 6), activation)]
    return nn.Sequential(*layers, nn.Linear(6, 3))


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize("head", ["dense", "fuzzy"])
@pytest.mark.parametrize(
    "backbone", ["lenet", "resnet20", "resnet29", "resnet164", "wrn-28-10", "wrn-28-12", "xception", "resnet18"]
)
def test_equals_captum_given_a_clone_for_each_relu(backbone, head):
    side = 71 if backbone == "xception" else 16
    network, images, target = Network(backbone, head, (3, side, side), 4), torch.rand(2, 3, side, side), [1, 3]
    with torch.no_grad():  # untrained, the signal explodes or every ReLU blocks it
        torch.optim.swa_utils.update_bn([images], network)
        if head == "fuzzy":
            network.head.mu.copy_(network.eval().features(images).mean(dim=0) + torch.randn_like(network.head.mu))
    ours = dc.guided_backprop(network, images, target)
    for module in network.eval().modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
    expected = GuidedBackprop(network).attribute(images.requires_grad_(), target=target)
    assert ours.min() < 0 < ours.max()
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), Apply(torch.relu), Apply(nn.functional.relu_)])
def test_equals_the_rule_written_out(relu):
    network, x = perceptron(relu, relu), torch.randn(20, 6)
    first, second, last = network[0], network[2], network[4]
    signal = last.weight[2].clamp(min=0) * (second(first(x).relu()) > 0)
    signal = (signal @ second.weight).clamp(min=0) * (first(x) > 0)
    with torch.inference_mode():
        ours = dc.guided_backprop(network, x.clone(), 2)
    torch.testing.assert_close(ours, signal @ first.weight)


@pytest.mark.parametrize(
    "other", [nn.GELU(), nn.ReLU6(), nn.SiLU(), nn.LeakyReLU(), nn.Tanh(), Apply(lambda x: x.clamp(min=0))]
)
def test_refuses_other_activations(other):
    network, x = perceptron(nn.ReLU(), other), torch.rand(2, 6)
    with pytest.raises(dc.CannotGuide, match="ReLU networks"):
        dc.guided_backprop(network, x, 0)


def test_never_calls_a_plain_gradient_guided():
    for network in nn.Linear(6, 3), torch.compile(perceptron(nn.ReLU()), backend="aot_eager"):
        with pytest.raises(dc.CannotGuide):
            dc.guided_backprop(network, torch.rand(2, 6), 0)


def test_leaves_a_training_module_as_it_was(same_weights):
    network, x = perceptron(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout()), torch.randn(4, 6)
    before = copy.deepcopy(network).eval()
    assert torch.equal(dc.guided_backprop(network, x, 1), dc.guided_backprop(before, x, 1))
    assert network.training and same_weights(network, before) and not x.requires_grad
    assert all(parameter.requires_grad and parameter.grad is None for parameter in network.parameters())


@pytest.mark.parametrize("target", [3, -1, 0.5, [0, 1, 2]])
def test_bad_target(target):
    with pytest.raises(ValueError, match="from 0 to 2"):
        dc.guided_backprop(perceptron(nn.ReLU()), torch.rand(2, 6), target)


def test_deletion_and_insertion_by_hand():
    """The class's probability is 0.9 while the first of four pixels is there, and 0.5 without it."""
    network = Apply(lambda x: torch.stack([1 + 8 * x[:, 0, 0, 0], torch.ones(len(x))], dim=1).log())
    maps = torch.tensor([[4.0, 3, 2, 1], [1, 2, 3, 4]]).view(2, 1, 2, 2)
    scores = deletion_insertion(network, torch.ones(2, 1, 2, 2), maps, torch.tensor([0, 0]), steps=4)
    torch.testing.assert_close(torch.stack(scores), torch.tensor([[0.55, 0.85], [0.85, 0.55]]))
