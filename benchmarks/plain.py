"""What a researcher would write with timm and scikit-learn alone. Each `yield` names the step that has just ended."""

import io
from collections.abc import Iterator
from pathlib import Path


def steps(root: Path, scratch: Path) -> Iterator[str]:
    """`root` has train/ and test/ folders of classes."""
    import hashlib

    import joblib
    import numpy as np
    import timm
    import torch
    from PIL import Image
    from sklearn import metrics
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from torchvision import transforms

    yield "import"
    train, test = (sorted((root / split).glob("*/*")) for split in ("train", "test"))
    assert {hashlib.sha1(Image.open(path).tobytes()).digest() for path in train + test}  # finds bad files and copies
    labels, truth = ([path.parent.name for path in paths] for paths in (train, test))
    yield "load_data"

    def backbone(pretrained: bool) -> torch.nn.Module:
        name = "vit_small_patch14_reg4_dinov2.lvd142m"
        return timm.create_model(name, pretrained, num_classes=0, img_size=224).eval().requires_grad_(False)

    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    scale = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    prepare = transforms.Compose([Image.open, lambda image: image.convert("RGB"), resize, transforms.ToTensor(), scale])

    def embed(paths: list[Path]) -> np.ndarray:
        batches = (torch.stack([prepare(path) for path in paths[at : at + 8]]) for at in range(0, len(paths), 8))
        return torch.cat([network(batch) for batch in batches]).numpy()

    for step in "fit", "a second fit":  # like ours, each reports the held-out accuracy
        network = backbone(True)
        probe = GridSearchCV(
            LogisticRegression(class_weight="balanced", max_iter=1000), {"alpha": np.logspace(3, -2, 6)}
        )
        probe.fit(embed(train), labels).score(held := embed(test), truth)
        yield step
    metrics.classification_report(truth, probe.predict(held), zero_division=0)
    yield "evaluate"
    probe.predict_proba(embed(test[:1]))
    yield "predict one"
    probe.predict_proba(embed(test))
    yield "predict a folder"
    from matplotlib.figure import Figure

    for step in "the first explain", "explain":
        image = prepare(test[0])[None].requires_grad_()
        (network(image) @ torch.tensor(probe.best_estimator_.coef_[0]).float()).backward()
        left, right = (figure := Figure()).subplots(1, 2)
        left.imshow(image[0].detach().permute(1, 2, 0).sigmoid())
        right.imshow(image.grad[0].abs().sum(dim=0))
        figure.savefig(io.BytesIO())
        yield step
    joblib.dump(probe, scratch / "probe")
    torch.save(network.state_dict(), scratch / "backbone")
    yield "save"
    joblib.load(scratch / "probe")
    backbone(False).load_state_dict(torch.load(scratch / "backbone"))
    yield "load"
