"""Section III-A: what the fuzzy head costs. Operations are counted, not timed, so every machine gives one verdict."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ...models.heads import FuzzyHead
from ...models.network import Network
from .verdicts import Result, Subject, claimed, holds

COST = Subject("The head's cost", "01_fuzzy_head", "the head's stated cost")
SAME = 0.01  # counts of operations within this share of each other are taken as equal


def claims() -> Iterator[dict[str, str]]:
    base, *doubled = (_flops(FuzzyHead(v, c), v) for v, c in ((256, 100), (512, 100), (256, 200)))
    ours = " and ".join(f"x{count / base:.2f}" for count in doubled) + " on doubling each"
    linear = all(abs(count / base / 2 - 1) < SAME for count in doubled)
    yield from _counted("The head's work grows as classes x features", "O(N_C N_V)", ours, linear)

    dense, fuzzy = (Network("resnet29", head, (1, 28, 28), 10) for head in ("dense", "fuzzy"))
    more = _flops(fuzzy, 1, 28, 28) / _flops(dense, 1, 28, 28) - 1
    yield from _counted("The fuzzy head adds no FLOPs to resnet29", "none", f"{more:+.3%}", more < SAME)

    extra, paper = _parameters(fuzzy) - _parameters(dense), 2 * 10 * fuzzy.n_features
    yield from _counted("It adds 2 N_C N_V parameters", f"{paper:,}", f"{extra:,}", extra == paper)


def _counted(claim: str, paper: str, ours: str, true: bool) -> list[dict[str, str]]:
    return claimed(COST, "Section III-A", claim, paper, [Result(ours, "counted", holds(true))])


@torch.no_grad()
def _flops(module: nn.Module, *shape: int) -> int:
    """Of the convolutions and matrix products for one input."""
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _product}) as counter:
        module.eval()(torch.zeros(1, *shape))
    return counter.get_total_flops()


def _product(_: torch.Size, left: torch.Size, right: torch.Size, **others: object) -> int:
    """PyTorch's counter has no formula for the in-place form."""
    return 2 * left.numel() * right[1]


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
