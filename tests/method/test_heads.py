import copy
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dcnfis_lib import FuzzyHead
from dcnfis_lib.heads import RuleScores


def random_head(features, rules, centre=0.0):
    head = FuzzyHead(features, rules)
    with torch.no_grad():
        head.mu.normal_(centre)
        head.beta.uniform_(0, 2)
        head.bias.normal_()
    return head


def algorithm_1(head, x):
    """The paper's loops, on Python floats."""
    mu, beta, weight, bias = (p.tolist() for p in (head.mu, head.beta, head.weight, head.bias))
    omega, zeta = torch.zeros(2, len(x), len(mu), dtype=torch.float64)
    for (n, row), i in itertools.product(enumerate(x.tolist()), range(len(mu))):
        omega[n, i] = sum(-0.5 * beta[i][j] * (row[j] - mu[i][j]) ** 2 for j in range(len(row)))
        zeta[n, i] = omega[n, i] + sum(weight[i][j] * row[j] for j in range(len(row))) + bias[i]
    return omega, zeta


@pytest.mark.parametrize("seed", range(10))
def test_values_and_gradients_equal_the_equations(seed):
    torch.manual_seed(seed)
    batch, features, rules = torch.randint(1, 9, (3,)).tolist()
    head = random_head(features, rules).double()
    x = torch.randn(batch, features, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(batch, rules, dtype=torch.float64)
    torch.testing.assert_close((head.firing(x), head(x)), algorithm_1(head, x), rtol=1e-12, atol=1e-12)
    head(x).backward(upstream)
    g, gap = upstream[:, :, None], x[:, None] - head.mu
    torch.testing.assert_close(x.grad, (g * (-head.beta * gap + head.weight)).sum(1))  # Eq. 6
    torch.testing.assert_close(head.mu.grad, (g * head.beta * gap).sum(0))  # Eq. 7
    torch.testing.assert_close(head.beta.grad, (g * -0.5 * gap**2).sum(0))
    torch.testing.assert_close(head.weight.grad, upstream.T @ x)
    torch.testing.assert_close(head.bias.grad, upstream.sum(0))


@pytest.mark.parametrize("centre", [0, 100, 10_000])
@pytest.mark.parametrize("autocast", [False, True])
def test_accurate_far_from_zero_and_under_autocast(centre, autocast):
    head, x = random_head(256, 5, centre), torch.randn(3, 256) + centre
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        omega, zeta = head.firing(x), head(x)
    assert zeta.dtype == torch.float32
    exact_omega, exact_zeta = algorithm_1(head, x)
    torch.testing.assert_close(omega.double(), exact_omega, rtol=1e-5, atol=0)
    torch.testing.assert_close(zeta.double(), exact_zeta, rtol=0, atol=1e-5 * exact_zeta.abs().max().item())
    omega.sum().backward()
    expected = (-0.5 * (x[:, None].double() - head.mu.double()) ** 2).sum(0)
    torch.testing.assert_close(head.beta.grad.double(), expected, rtol=1e-4, atol=1e-4)


def test_second_derivatives():
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4), (3, 4), (3, 4), (3, 4)]]
    assert torch.autograd.gradgradcheck(lambda x, *rules: RuleScores.apply(x, torch.ones(4).double(), *rules), inputs)


class Outputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if isinstance(result := function(*args, **(kwargs or {})), torch.Tensor):
            self.seen.append((str(function), result))
        return result


def test_makes_no_tensor_of_batch_by_rules_by_features():
    head, x = FuzzyHead(30, 20), torch.randn(10, 30, requires_grad=True)
    with Outputs() as outputs:
        head(x).sum().backward()
    assert max(tensor.numel() for _, tensor in outputs.seen) == 20 * 30


def test_escapes_a_users_reduced_matmul_precision():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        with Outputs() as outputs:
            zeta = FuzzyHead(8, 3)(torch.randn(2, 8))
    finally:
        matmul.fp32_precision = before
    assert {tensor.dtype for name, tensor in outputs.seen if "mm" in name} == {torch.float64}
    assert zeta.dtype == torch.float32


def test_one_bad_row_leaves_the_others_alone():
    head, x = random_head(8, 3), torch.randn(4, 8)
    expected = head(x)[1:]
    x[0] = torch.nan
    assert torch.equal(head(x)[1:], expected)


@pytest.mark.parametrize("read", [lambda head: head.beta, lambda head: head.state_dict()["beta"]])
def test_beta_stops_at_zero_and_grows_again_in_a_plain_loop(read):
    head, x = copy.deepcopy(FuzzyHead(3, 2)), torch.full((1, 3), 2.0)
    optimiser = torch.optim.SGD([p for name, p in head.named_parameters() if name == "beta"], lr=1.0)
    for sign, expected in (-1, 0.0), (-1, 0.0), (1, 2.0):
        optimiser.zero_grad()
        (sign * (head(x) + head(x)).sum() / 2).backward()  # two passes before one backward
        optimiser.step()
        assert torch.equal(read(head), torch.full((2, 3), expected))


def test_starts_as_the_authors_did():
    head = FuzzyHead(50, 10)
    assert (head.mu == 0).all() and (head.beta == 1).all() and (head.bias == 0).all()
    assert 0.9 < head.weight.abs().max() / (6 / 60) ** 0.5 <= 1


def test_names_a_wrong_width():
    with pytest.raises(ValueError, match=r"\[batch, 4\]"):
        FuzzyHead(4, 2)(torch.zeros(3, 1))


def test_exports_compiles_and_replicates():
    head, x = random_head(4, 3), torch.randn(2, 4)
    replica = head._replicate_for_data_parallel()  # as nn.DataParallel does
    for name, parameter in head.named_parameters():
        setattr(replica, name, parameter * 1)
    for variant in torch.export.export(head, (x,)).module(), torch.compile(head, backend="aot_eager"), replica:
        torch.testing.assert_close(variant(x), head(x))
