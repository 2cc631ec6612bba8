import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import dcnfis_lib as dc
from dcnfis_lib.novelty import Distance, Novelty


def test_distances_equal_scipy():
    x, labels, new = torch.randn(300, 4) @ (torch.eye(4) + 0.3), 2 * (torch.arange(300) % 3), torch.randn(7, 4)
    means = torch.stack([x[labels == label].mean(dim=0) for label in (0, 2, 4)])
    precision = np.linalg.inv(np.cov((x - means[labels // 2]).numpy().T, bias=True))
    expected = cdist(new, means, "mahalanobis", VI=precision).min(axis=1)
    np.testing.assert_allclose(Distance.fit(x, labels)(new), expected, rtol=0.01)


def test_with_few_images_the_minor_directions_share_one_variance():
    x, new = torch.randn(10, 12) * torch.linspace(0.1, 3, 12), torch.randn(7, 12)
    variances, axes = np.linalg.eigh(np.cov(x.numpy().T, bias=True))
    variances[:7] = variances[:7].mean()
    expected = cdist(new, x.mean(dim=0, keepdim=True), "mahalanobis", VI=axes / variances @ axes.T)[:, 0]
    np.testing.assert_allclose(Distance.fit(x, torch.zeros(10).long())(new), expected, rtol=0.02)


@pytest.mark.parametrize("features, aside", [(5, 19), (5, 200), (60, 39)])
def test_about_one_familiar_image_in_twenty_is_flagged(features, aside):
    shares, rows = [], torch.arange(100 + aside)
    for _ in range(150):
        x, detail = torch.randn(300 + aside, features), torch.randn(300 + aside, 4)
        novelty = Novelty.fit(x[200:], detail[200:], rows % 2, rows < aside)
        shares.append((novelty(x[:200], detail[:200]) > novelty.threshold).float().mean())
    assert 0.035 < np.mean(shares) < 0.07


@pytest.mark.parametrize("head", ["fuzzy", "dense"])
def test_every_head_flags_digits_noise_and_blank_frames_also_after_saving(small, tmp_path, head):
    model = dc.fit(small, head=head, epochs=4, verbose=False)
    model.save(tmp_path / "a.safetensors")
    loaded = dc.load(tmp_path / "a.safetensors")
    blank = np.linspace(0, 1, 20)[:, None, None] * np.ones((28, 28))
    for images in load_digits().images[:100] / 16, np.random.default_rng(0).random((50, 28, 28)), blank:
        assert (found := loaded.predict(images)).unfamiliar.mean() >= 0.9 and found.equals(model.predict(images))
    own = loaded.predict(small.test)
    assert own.unfamiliar.mean() < 0.15 and own.novelty[own.unfamiliar].min() > own.novelty[~own.unfamiliar].max()
