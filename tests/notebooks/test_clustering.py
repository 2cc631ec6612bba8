import numpy as np
import pytest
import torch

from dcnfis_lib.experiments.notebook import definitions

fuzzy = definitions("03_fuzzy_methods")
cluster, classify = fuzzy.cluster, fuzzy.classify


def memberships(x, clusters, m):
    return fuzzy.memberships(fuzzy.distances(x, *clusters), m)


@pytest.mark.parametrize("ellipsoids", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_round_equals_the_textbook_equations(ellipsoids, seed):
    random = np.random.default_rng(seed)
    x, m = torch.tensor(random.normal(size=(80, 3)) @ random.normal(size=(3, 3)) + random.normal(size=(80, 3))), 1.8
    before, after = (cluster(x, 3, m, ellipsoids, seed, rounds) for rounds in (2, 3))
    squares = []
    for place, weights in enumerate(memberships(x, before, m).numpy().T ** m):
        centre = np.average(x, axis=0, weights=weights)
        covariance = np.cov(x.numpy().T, aweights=weights, bias=True)
        metric = np.linalg.det(covariance) ** (1 / 3) * np.linalg.inv(covariance) if ellipsoids else np.eye(3)
        squares.append([(point - centre) @ metric @ (point - centre) for point in x.numpy()])
        np.testing.assert_allclose(after[0][place], centre)
    expected = [[1 / sum((d / other) ** (1 / (m - 1)) for other in row) for d in row] for row in np.transpose(squares)]
    np.testing.assert_allclose(memberships(x, after, m), expected, rtol=1e-6)


def test_fcm_finds_the_known_centres_of_iris():
    """The optimum for three clusters and m = 2, as in Bezdek's work and R's e1071."""
    from sklearn.datasets import load_iris

    centres = cluster(torch.tensor(load_iris().data), 3, 2, ellipsoids=False, rounds=200)[0]
    known = [[5.004, 3.414, 1.483, 0.254], [5.889, 2.761, 4.364, 1.397], [6.775, 3.052, 5.647, 2.054]]
    np.testing.assert_allclose(sorted(centres.tolist()), known, atol=0.01)


@pytest.mark.filterwarnings("ignore:Number of distinct")
@pytest.mark.parametrize("ellipsoids", [False, True])
def test_singular_covariances_and_repeated_points(ellipsoids):
    line = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None] * torch.tensor([1, 2, 0, 0])
    x, labels = torch.cat([line, torch.full((20, 4), 9.0)]), torch.arange(40) // 20
    clusters = cluster(x, 5, 1.1, ellipsoids)
    torch.testing.assert_close(memberships(x, clusters, 1.1).sum(dim=1), torch.ones(40, dtype=torch.float64))
    assert torch.equal(classify(clusters, 1.1, x, labels, x), labels)
    assert torch.equal(classify(clusters, 1.1, x, 1 - labels, x), 1 - labels)
