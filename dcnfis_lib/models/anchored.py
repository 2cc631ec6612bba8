"""A rule base that decides alone, and whose centres sit among their images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .heads import RuleHead

RUNNERS_UP = 0.05  # of `hold`, for each rule of the class, so that one which wins no image drifts back among them


class Terms(NamedTuple):
    """The weights in an anchored head's losses. docs/results.md says how they were chosen."""

    pull: float
    hold: float  # with ten classes. More classes push a centre harder, so it grows with their square root
    fit: float
    firm: float  # times `hold`: none of it below a batch accuracy of 0.85, and all from 0.95
    floor: float  # added to each clause's variance, as a share of the mean variance
    settle: float  # of the rules' fit to their images, against the cross-entropy, in `AnchoredHead.settle`


def terms(pooled: bool) -> Terms:
    if pooled:  # averages of normalised maps are smooth, and show a foreign image in those that a class leaves idle
        return Terms(pull=0, hold=1000, fit=10, firm=0, floor=0.005, settle=0.3)
    # A ReLU layer's outputs are mostly zero with long tails, which narrow clauses misjudge, and can grow without bound.
    return Terms(pull=0.1, hold=3.5, fit=0.3, firm=10, floor=1, settle=0)


class AnchoredHead(RuleHead):
    """A class's score is the firing of its strongest rule. There is no linear term, and rules have no weights.

    Add `penalty` to the cross-entropy: it is what holds the rules to their images. `pooled` suits that penalty to
    features that come from global average pooling, as a ResNet's do.
    """

    def __init__(self, n_features: int, n_classes: int, rules_per_class: int = 1, pooled: bool = False) -> None:
        super().__init__(n_features, n_classes, rules_per_class)
        self.terms = terms(pooled)
        self.log_beta = nn.Parameter(torch.zeros_like(self.mu))

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self.log_beta.exp()

    def forward(self, x: Tensor) -> Tensor:
        """[batch, classes]"""
        return self.firing(x).unflatten(1, (-1, self.rules_per_class)).amax(dim=2)

    def penalty(self, x: Tensor, labels: Tensor) -> Tensor:
        """Between each image and the rule of its class that it fires most:

        pull    draws the features and the centre together.
        hold    draws the centre alone, against the cross-entropy's push away from other classes.
        fit     gives the clauses the relative widths of the data, and leaves their common scale to the cross-entropy.
        firm    tightens `hold` once the batch is mostly classified correctly. Rules then fit their images so closely
                that foreign ones stand out. A base that is still struggling needs the freedom more.
        """
        own = labels[:, None] * self.rules_per_class + torch.arange(self.rules_per_class, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            held = (x.detach()[:, None] - self.mu[own]).square()  # [batch, the class's rules, features]
            best = (held * self.beta[own]).sum(dim=2).argmin(dim=1, keepdim=True)
            rule = own.gather(1, best)[:, 0]
            mu, log_beta, away = self.mu[rule], self.log_beta[rule], held.mean(dim=2)
            pull = (x - mu).square().mean(dim=1)
            hold = away.gather(1, best)[:, 0] + RUNNERS_UP * away.mean(dim=1)
            squares = (x - mu).detach().square()
            squares = squares + self.terms.floor * squares.mean(dim=1, keepdim=True) + 1e-12
            fit = (squares * log_beta.exp()).mean(dim=1).log() - log_beta.mean(dim=1)
            if self.terms.firm:
                accuracy = (self(x.detach()).argmax(dim=1) == labels).float().mean()
                hold = hold * (1 + self.terms.firm * (10 * accuracy - 8.5).clamp(0, 1))
        # `hold` and `fit` only steer the rules. Their values would swamp the reported loss, or turn it negative.
        steering = self.terms.hold * (len(self.mu) / self.rules_per_class / 10) ** 0.5 * hold + self.terms.fit * fit
        return self.terms.pull * pull + (steering - steering.detach())

    @torch.no_grad()
    def start(self, x: Tensor, labels: Tensor) -> None:
        """Put each class's centres on its images' features: at their mean, or for several rules by k-means."""
        for label in labels.unique().tolist():
            own, centres = x[labels == label].float(), self.mu[label * self.rules_per_class :][: self.rules_per_class]
            centres[:] = own.mean(dim=0)
            if (count := min(self.rules_per_class, len(own.unique(dim=0)))) > 1:
                from sklearn.cluster import KMeans

                found = KMeans(count, n_init=3, random_state=0).fit(own.cpu().numpy()).cluster_centers_
                centres[:count] = torch.from_numpy(found)

    def settle(self, x: Tensor, labels: Tensor) -> bool:
        """After training, refit the rules to the final features: by cross-entropy, and by a Gaussian likelihood.

        A deep base draws some classes far tighter than others. Their rules stay wide, since `penalty` leaves each
        rule's scale free, and so welcome foreign images. Here all rules share one scale, the mean of those learned.

        Widths from fewer images than features would overfit, so a rule that wins fewer starts from its own. If a class
        has no better rule, or the features are not pooled, this changes nothing and returns False.
        """
        with torch.no_grad():
            x = x.detach().to(self.mu.dtype)
            own = self.firing(x).unflatten(1, (-1, self.rules_per_class))[torch.arange(len(x)), labels]
            rule = labels * self.rules_per_class + own.argmax(dim=1)
            busy = rule.bincount(minlength=len(self.mu)) >= max(x.shape[1], 2)
            if not (self.terms.settle and busy.view(-1, self.rules_per_class).any(dim=1).all()):
                return False
            scale = -2 * own.amax(dim=1).mean() / x.shape[1]
            variance, mean = scale / self.beta, self.mu.clone()
            for number in busy.nonzero()[:, 0].tolist():
                variance[number], mean[number] = torch.var_mean(x[rule == number], dim=0)
            variance[busy] += self.terms.floor * variance[busy].mean()
            if not (scale > 0 and variance.all()):
                return False
        # Measured from each rule's own Gaussian and in its deviations, the problem is well conditioned.
        shift, narrowing = (torch.zeros_like(mean, requires_grad=True) for _ in range(2))
        optimiser = torch.optim.LBFGS([shift, narrowing], max_iter=50, line_search_fn="strong_wolfe")

        def rules() -> dict[str, Tensor]:
            return {"mu": mean + shift * variance.sqrt(), "log_beta": narrowing + (scale / variance).log()}

        def loss() -> Tensor:
            optimiser.zero_grad()
            misfit = (narrowing.exp() * (1 + shift.square()) - narrowing).mean()
            logits = torch.func.functional_call(self, rules(), x)
            (total := nn.functional.cross_entropy(logits, labels) + self.terms.settle * misfit).backward()
            return total.detach()

        optimiser.step(loss)
        self.load_state_dict(rules())
        return True
