from dataclasses import replace

import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam

import dcnfis_lib as dc
from dcnfis_lib import saliency
from dcnfis_lib.data.arrays import from_arrays
from dcnfis_lib.experiments.notebook import definitions
from dcnfis_lib.network import Network

faithfulness = definitions("05_medoids_and_saliency")


@pytest.mark.parametrize("shade", [0, 255])
def test_the_default_map_finds_the_mark_that_decides(shade):
    random = np.random.default_rng(0)
    pixels, labels, corners = (
        random.integers(90, 170, (640, 24, 24), "u1"),
        np.arange(640) % 2,
        random.integers(2, 18, (640, 2)),
    )
    for image, (row, column) in zip(pixels[1::2], corners[1::2], strict=True):
        image[row : row + 4, column : column + 4] = shade
    model = dc.fit(from_arrays("marks", (pixels[40:], labels[40:]), (pixels[:40], labels[:40])), verbose=False)
    maps = torch.stack([model.explain(image).saliency for image in pixels[1:40:2]])
    offsets = np.stack(np.divmod(maps.flatten(1).argmax(dim=1).numpy(), 24), axis=1) - corners[1:40:2]
    assert ((offsets >= 0) & (offsets < 4)).all(axis=1).mean() >= 0.9


def test_the_default_map_accounts_for_the_gap_and_depends_on_the_rival_and_the_head(model, small):
    pixels = model.pixels(small.test.image(0))
    label, *_, last = (model.classes[number] for number in model.network(pixels)[0].argsort(descending=True))
    near, far = model.explain(pixels), model.explain(pixels, rival=last)
    change = (model.network(pixels) - model.network(model.network.features.mean[None]))[0].tolist()
    expected = change[model.classes.index(label)] - change[model.classes.index(last)]
    assert far.saliency.sum().item() == pytest.approx(expected, rel=0.05)
    shuffled = replace(model, network=faithfulness.randomised(model.network), _gallery=None).explain(pixels)
    for other in far, shuffled:
        assert faithfulness.correlation(near.saliency[None], other.saliency[None]) < 0.7


def test_grad_cam_equals_captum_on_a_resnets_last_two_stages():
    network, images = Network("test_resnet", "dense", (3, 96, 96), 2).eval(), torch.rand(2, 3, 96, 96)
    network.head.layers[0].weight.data[0] = 0  # so that the gap is class 1's logit
    ours, method = saliency.saliency(network, images, saliency.gap(torch.tensor([1, 1]), torch.tensor([0, 0]), 2))
    stages = network.features.backbone.layer3, network.features.backbone.layer4
    cams = [LayerGradCam(network, stage).attribute(images, 1) for stage in stages]
    scaled = [torch.nn.functional.interpolate(cam / cam.abs().amax((2, 3), True), 96, mode="bilinear") for cam in cams]
    assert method == "Grad-CAM"
    torch.testing.assert_close(ours, sum(scaled), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "backbone, side", [("test_vit", 160), ("swin_tiny_patch4_window7_224", 224), ("test_convnext", 96)]
)
def test_grad_cam_is_local_for_tokens_and_for_channels_last(backbone, side):
    """On a flat image, only the patches near a mark differ from the others."""
    network, images = Network(backbone, "dense", (3, side, side), 2).eval(), torch.full((2, 3, side, side), 0.5)
    images[1, :, :32, -32:] = torch.randn(3, 32, 32) * 5
    maps, method = saliency.saliency(network, images, torch.tensor([[1.0, -1], [1, -1]]))
    change = (maps[1, 0] - maps[0, 0]) - (maps[1, 0] - maps[0, 0]).median()
    assert method == "Grad-CAM" and maps.shape == (2, 1, side, side)
    assert change[:32, -32:].abs().mean() > change[-32:, :32].abs().mean()


def test_methods_are_found_as_people_type_them(model, small):
    typed = {
        "grad-cam": "Grad-CAM",
        "GradCAM": "Grad-CAM",
        "guided_backprop": "guided backpropagation",
        "occlusion": "occlusion",
    }
    for name, method in typed.items():
        explanation = model.explain(small.test.image(0), method=name)
        assert explanation.method == method and all(panel.saliency.std() > 0 for panel in explanation.panels)
    for name in "grad", "", "lime":
        with pytest.raises(ValueError, match="Valid: guided backpropagation"):
            model.explain(small.test.image(0), method=name)
