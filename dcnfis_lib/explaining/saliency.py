"""Guided backpropagation, and what all saliency maps share. Positive values speak for a class."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..models.network import evaluating

Target = int | Sequence[int] | Tensor

# What guided backpropagation passes through unchanged, by the names of autograd's nodes: arithmetic, convolution,
# pooling, normalisation and reshaping. Anything else is an activation that it has no rule for.
TRANSPARENT = re.compile(
    r"(RuleScores|Add|Sub|Rsub|Mul|Div|Neg|Pow|Sum|Mean|Mm|Addmm|Bmm|Mv|Linear|\w*Convolution\w*|\w*Pool\w*|Amax"
    r"|\w*(Batch|Layer|Group)Norm\w*|\w*Pad\w*|Upsample\w*|(Unsafe)?View|Reshape\w*|Permute|Transpose|T|Expand|Repeat"
    r"|Squeeze|Unsqueeze|Slice|Select|Index\w*|Gather|Split\w*|Unbind|Cat|Stack|Flip|Roll|AsStrided|Alias|Clone|ToCopy)"
    r"Backward\d*"
)


class CannotGuide(ValueError):
    """The network is not one that guided backpropagation is defined for."""


@dataclass(frozen=True, eq=False)
class Panel:
    """An image [channels, height, width] in [0, 1] and its saliency, or a note on why there is none."""

    title: str
    image: Tensor | None = None
    saliency: Tensor | None = None
    note: str = ""
    over: bool = False  # whether the map is drawn over the image, or on its own as in the paper


def guided_backprop(module: nn.Module, images: Tensor, target: Target) -> Tensor:
    """Signed maps shaped like `images`: the gradient of output `target`, less what is negative at any ReLU.

    `target` is one class for all images, or one for each. The ReLUs are found in the recorded graph, so modules,
    function calls and in-place forms all count, and a ReLU's input may also feed a skip connection. The module
    runs in evaluation mode and is left as it was. Raises CannotGuide unless its activations are all ReLU.
    """
    with differentiating(module):
        images = images.detach().clone().requires_grad_()
        outputs = module(images.clone())  # a first layer may work in place
        chosen = outputs.gather(1, _targets(target, outputs)[:, None])
        for relu in _relus(outputs.grad_fn):
            relu.register_prehook(lambda gradients: (gradients[0].clamp(min=0),))
        return torch.autograd.grad(chosen.sum(), images)[0]


@contextmanager
def differentiating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, with a graph that holds only what depends on the images."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        with evaluating(module), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _targets(target: Target, outputs: Tensor) -> Tensor:
    if outputs.ndim != 2:
        raise ValueError(f"The module must return [batch, classes], not {list(outputs.shape)}.")
    batch, classes = outputs.shape
    targets = torch.as_tensor(target, device=outputs.device).flatten()
    if targets.is_floating_point() or len(targets) not in (1, batch) or targets.min() < 0 or targets.max() >= classes:
        raise ValueError(f"target must be a class from 0 to {classes - 1}, or one for each of the {batch} images.")
    return targets.long().expand(batch).clone()


def _relus(last: Node | None) -> list[Node]:
    nodes, pending = set(), [last]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    relus = [node for node in nodes if node.name() == "ReluBackward0"]
    others = {node.name() for node in nodes if not (node is last and "Softmax" in node.name())}
    others -= {"ReluBackward0", "torch::autograd::AccumulateGrad"}
    if unknown := sorted(re.sub(r"Backward\d*$", "", name) for name in others if not TRANSPARENT.fullmatch(name)):
        raise CannotGuide(
            f"Guided backpropagation is defined for ReLU networks, and this one uses {', '.join(unknown)} "
            "(Hardtanh is ReLU6; pass a compiled model in its uncompiled form)."
        )
    if not relus:
        raise CannotGuide("This network has no ReLU, so guided backpropagation would only be the plain gradient.")
    return relus
