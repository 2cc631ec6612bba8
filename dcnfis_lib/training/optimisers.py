"""The optimisers that settings name. One of them, Muon, is written here."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .settings import Settings

MOMENTUM = 0.9
QUINTIC = 3.4445, -4.7750, 2.0315  # Newton-Schulz coefficients that push singular values towards 1 in five rounds


def choose(settings: Settings, backbone: nn.Module, head: nn.Module) -> list[torch.optim.Optimizer]:
    """Nothing in a head is decayed, so that all heads get the same treatment."""
    kernels = [p for p in backbone.parameters() if p.ndim > 1]
    rest = [p for p in backbone.parameters() if p.ndim <= 1]
    groups = [{"params": rest + list(head.parameters()), "weight_decay": 0.0}]
    if settings.head_rate != 1:
        apart = {"params": list(head.parameters()), "weight_decay": 0.0, "share": settings.head_rate}
        groups = [{"params": rest, "weight_decay": 0.0}, apart]
    extra: list[torch.optim.Optimizer] = []
    if kernels and settings.optimiser == "muon":
        half = kernels[0].is_cuda and settings.precision_on(kernels[0].device) == "bf16"  # for the tensor cores
        extra.append(Muon(kernels, settings.lr, settings.weight_decay, half))
    elif kernels:
        groups.append({"params": kernels, "weight_decay": settings.weight_decay})
    if settings.optimiser == "sgd":
        return [torch.optim.SGD(groups, settings.lr, momentum=0.9)]
    kind = torch.optim.Adam if settings.optimiser == "adam" else torch.optim.AdamW
    return [kind(groups, settings.lr, eps=1e-7, fused=True), *extra]


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made nearly orthogonal (Jordan et al., 2024).

    torch.optim.Muon refuses convolution kernels and computes in bfloat16, which most CPUs only emulate. This one
    orthogonalises in bfloat16 only if `half`.
    """

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float, half: bool = False) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        self.half = half

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # kernels of one shape move together, in a few large operations
            for kernel in group["params"]:
                if kernel.grad is not None:
                    alike[kernel.shape].append(kernel)
                    if not self.state[kernel]:
                        self.state[kernel]["momentum"] = kernel.new_zeros(len(kernel), kernel[0].numel())
            for shape, kernels in alike.items():
                gradients = torch.stack([kernel.grad for kernel in kernels]).flatten(2)
                momenta = [self.state[kernel]["momentum"] for kernel in kernels]
                torch._foreach_lerp_(momenta, gradients.unbind(), 1 - MOMENTUM)
                directions = gradients.lerp(torch.stack(momenta), MOMENTUM)
                updates = orthogonalise(directions.bfloat16() if self.half else directions)
                size = 0.2 * max(updates.shape[1:]) ** 0.5  # AdamW's typical update size, so that one rate serves both
                laid_out = kernels[0].new_empty_strided((len(kernels), *shape), (shape.numel(), *kernels[0].stride()))
                laid_out.copy_(updates.unflatten(2, shape[1:]))
                torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
                if isinstance(group["lr"], Tensor):  # as in a CUDA graph; `alpha` takes only a number
                    torch._foreach_sub_(kernels, laid_out.mul_(group["lr"] * size).unbind())
                else:
                    torch._foreach_sub_(kernels, laid_out.unbind(), alpha=group["lr"] * size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Of [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
