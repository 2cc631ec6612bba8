import numpy as np
import pytest
import torch
from scipy import ndimage

from dcnfis_lib import Settings
from dcnfis_lib.training.augment import DRAWS, augment


@pytest.mark.parametrize("fill, mode", [("nearest", "edge"), ("reflect", "symmetric")])
def test_whole_pixel_moves_are_exactly_the_padded_crops(fill, mode):
    image = torch.rand(3, 10, 20)
    moved = augment(image.expand(600, -1, -1, -1), Settings(flip=True, shift=0.1, fill=fill), torch.rand(600, DRAWS))
    padded = np.pad(image.numpy(), [(0, 0), (1, 1), (2, 2)], mode)
    crops = [padded[:, y : y + 10, x : x + 20][..., ::way] for y in range(3) for x in range(5) for way in (1, -1)]
    assert {one.numpy().tobytes() for one in moved} == {crop.tobytes() for crop in crops}


@pytest.mark.parametrize("fill", ["nearest", "reflect"])
def test_subpixel_shift_equals_scipy(fill):
    image, draws = torch.rand(1, 1, 20, 20), torch.tensor([[0.9, 0.8, 0.1, 0.5, 0.5]])
    ours = augment(image, Settings(shift=0.1, subpixel=True, fill=fill), draws)
    np.testing.assert_allclose(ours[0, 0], ndimage.shift(image[0, 0], (-1.2, 1.6), order=1, mode=fill), atol=1e-5)


@pytest.mark.parametrize("draw, degrees", [(0.0, -18), (1.0, 18)])
def test_rotation_is_a_share_of_a_full_turn(draw, degrees):
    image = torch.rand(1, 1, 21, 31)
    ours = augment(image, Settings(rotate=0.05), torch.full((1, DRAWS), draw))
    expected = ndimage.rotate(image[0, 0], degrees, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(ours[0, 0], expected, atol=1e-4)


@pytest.mark.parametrize("draw, slope", [(0.0, 0.85), (1.0, 0.95)])
def test_negative_zoom_zooms_in(draw, slope):
    ramp = torch.arange(20.0).expand(1, 1, 20, 20)
    zoomed = augment(ramp, Settings(zoom=(-0.15, -0.05)), torch.full((1, DRAWS), draw))
    np.testing.assert_allclose(zoomed.diff(), slope, atol=1e-4)
