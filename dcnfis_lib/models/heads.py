"""The classifiers that sit on a backbone's features: the paper's fuzzy rule base and the dense baseline."""

import torch
from torch import Tensor, nn

from .. import checks


class Head(nn.Module):
    """Maps features [batch, features] to logits [batch, classes]."""

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        """The head's own loss for each image, which the training loop adds to the cross-entropy."""
        return x.new_zeros(len(x))


class DenseHead(Head):
    """One linear layer, after a hidden ReLU layer where the backbone's own classifier has one."""

    def __init__(self, n_features: int, n_classes: int, hidden: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *([nn.Linear(n_features, hidden), nn.ReLU()] if hidden else []), nn.Linear(hidden or n_features, n_classes)
        )
        glorot(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class FuzzyHead(Head):
    """The modified ANFIS of Eq. 2-5, with one rule per class.

        omega[i] = -0.5 * sum_j beta[i, j] * (x[j] - mu[i, j]) ** 2     (Eq. 2-3, `firing`)
        zeta[i]  = omega[i] + sum_j weight[i, j] * x[j] + bias[i]       (Eq. 4, `forward`)

    Softmax (Eq. 5) is left to the loss. The square is expanded into matrix products, so no tensor of
    batch x rules x features is ever made.
    """

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__()
        checks.within("n_features", n_features, 1, whole=True)
        checks.within("n_classes", n_classes, 1, whole=True)
        self.mu = nn.Parameter(torch.zeros(n_classes, n_features))
        self.register_parameter("beta", nn.Parameter(torch.ones(n_classes, n_features)))
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(n_classes, n_features)))
        self.bias = nn.Parameter(torch.zeros(n_classes))

    @property
    def beta(self) -> Tensor:
        """The precisions, clipped at zero in place whenever they are read.

        That equals clipping after each optimiser step, in a loop that need not know about it. Autograd does
        not see the clip, so the gradient stays Eq. 7's and an entry at zero can grow again.
        """
        beta = self._parameters.get("beta")
        if beta is None:
            raise AttributeError("beta")
        beta.data.clamp_(min=0)
        return beta

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        _ = self.beta  # clips
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def forward(self, x: Tensor) -> Tensor:
        """zeta: [batch, classes]."""
        return self._scores(x, linear=True)

    def firing(self, x: Tensor) -> Tensor:
        """omega, the logarithm of each rule's firing strength: [batch, rules]."""
        return self._scores(x, linear=False)

    def _scores(self, x: Tensor, linear: bool) -> Tensor:
        if x.shape[-1] != self.mu.shape[1]:
            raise ValueError(f"This head takes [batch, {self.mu.shape[1]}] features, not {list(x.shape)}.")
        result = torch.promote_types(torch.promote_types(x.dtype, self.mu.dtype), torch.float32)
        dtype = torch.float64 if _matmul_is_rounded(x.device) else result
        # The expansion subtracts large, close numbers. So it never runs in reduced precision, and it measures
        # from the middle of the centres, which leaves x - mu unchanged and the terms small.
        with torch.autocast(x.device.type, enabled=False):
            mu, beta = self.mu.to(dtype), self.beta.to(dtype)
            origin = mu.detach().mean(dim=0)
            x, mu = x.to(dtype) - origin, mu - origin
            slope = beta * mu  # [rules, features]
            offset = -0.5 * (slope * mu).sum(dim=1)  # [rules]
            if linear:
                weight = self.weight.to(dtype)
                slope, offset = slope + weight, offset + weight @ origin + self.bias
            return (nn.functional.linear(x, slope, offset) + nn.functional.linear(-0.5 * x * x, beta)).to(result)

    def extra_repr(self) -> str:
        return f"n_features={self.mu.shape[1]}, n_classes={self.mu.shape[0]}"


def _matmul_is_rounded(device: torch.device) -> bool:
    """Whether the user has let float32 matrix products run as TF32 or bfloat16."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return backend is not None and backend.matmul.fp32_precision in ("tf32", "bf16")


def glorot(module: nn.Module) -> None:
    """Keras' default initialisation: Glorot-uniform kernels and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
