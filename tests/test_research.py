"""Uneven classes, scores with intervals, new images, data in memory, and export."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageFile
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from torch.utils.data import Subset, TensorDataset

import dcnfis_lib as dc
from dcnfis_lib.evaluation import Evaluation, sharpness
from dcnfis_lib.training import Run


def test_a_rare_class_is_found_as_a_balanced_regression_finds_it(sample):
    """Twelve images make any one pair of classes noisy, so this is the mean over five."""
    found = []
    for pair in (0, 3), (0, 6), (7, 5), (4, 2), (9, 7):
        rows = [np.flatnonzero(sample.train.labels == label)[:n] for label, n in zip(pair, [124, 12], strict=True)]
        train, test = sample.train.take(np.concatenate(rows)), sample.test.take(np.isin(sample.test.labels, pair))
        data = dc.load_data(((train.pixels, train.labels), (test.pixels, test.labels)))
        baseline = LogisticRegression(class_weight="balanced").fit(train.pixels.reshape(136, -1) / 255, train.labels)
        said = baseline.predict(test.pixels.reshape(len(test), -1) / 255)
        ours = [dc.fit(data, verbose=False, **one).evaluate(data) for one in ({}, {"balance": False})]
        found.append([metrics.balanced_accuracy_score(test.labels, said), *(one.balanced_accuracy for one in ours)])
    theirs, default, unbalanced = np.mean(found, axis=0)
    assert default > theirs - 0.02 and default > unbalanced + 0.03


def test_even_classes_train_as_without_balance(sample, same_weights):
    even = replace(
        sample, train=sample.train.take(pd.Series(sample.train.labels).groupby(sample.train.labels).head(20).index)
    )
    assert same_weights(*(dc.train(even, dc.Settings(epochs=2, balance=one), "cpu").network for one in (True, False)))


def scored(labels, predictions, **others):
    return Evaluation([*"abcd"], np.asarray(labels), np.asarray(predictions)[:, None], **others)


def test_scores_equal_scikit_learns_and_scipys():
    random = np.random.default_rng(0)
    labels, confidence = random.choice(3, 300, p=[0.7, 0.2, 0.1]), random.uniform(0.3, 1, 300)
    predictions = np.where(random.random(300) < 0.7, labels, random.integers(0, 4, 300))
    found, right = scored(labels, predictions, confidence=confidence), labels == predictions
    with pytest.warns(match="classes not in y_true"):
        assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
    assert found.macro_f1 == pytest.approx(metrics.f1_score(labels, predictions, average="macro"))
    counts = np.histogram(confidence, 15, (0, 1))[0]
    true, said = calibration_curve(right, confidence, n_bins=15, strategy="uniform")
    assert found.calibration_error == pytest.approx(abs(true - said) @ counts[counts > 0] / 300)
    assert found.interval == pytest.approx(stats.binomtest(right.sum(), 300).proportion_ci(method="wilson"))

    def recall(labels, right):
        return pd.Series(right).groupby(labels).mean().mean()

    plain = stats.bootstrap((labels, right), recall, paired=True, n_resamples=1000, method="percentile", random_state=0)
    assert found.scores.loc["balanced accuracy", ["low", "high"]].tolist() == pytest.approx(
        plain.confidence_interval, abs=0.015
    )
    assert f"{found.interval[0]:.1%} to {found.interval[1]:.1%}" in repr(found)


def test_intervals_over_groups_cover_where_those_over_images_do_not():
    random, groups, covered = np.random.default_rng(0), np.arange(600) // 20, []
    for _ in range(400):
        wrong = (random.random(600) > random.beta(1.6, 0.4, 30)[groups]).astype(int)
        both = (scored(0 * wrong, wrong, groups=one).interval for one in (groups, None))
        covered.append([low <= 0.8 <= high for low, high in both])
    assert 0.92 < np.mean(covered, axis=0)[0] < 0.98 and np.mean(covered, axis=0)[1] < 0.6
    labels = groups % 2
    wide, narrow = (scored(labels, labels ^ wrong, groups=one).scores for one in (groups, None))
    assert ((wide.high - wide.low) > 2 * (narrow.high - narrow.low))[:3].all()


def test_no_mistake_is_no_certainty():
    assert (scored([0, 1] * 5, [0, 1] * 5).scores.low[:3] < 0.85).all()


@pytest.mark.parametrize("recall", [0.1, 0.25, 0.9])
def test_the_interval_of_balanced_accuracy_covers_with_a_class_of_three(recall):
    labels, covered = np.repeat([0, 1], [30, 3]), 0
    for right in range(4):
        low, high = scored(labels, np.repeat([0, 1], [33 - right, right])).scores.loc["balanced accuracy"][1:]
        covered += stats.binom.pmf(right, 3, recall) * (low <= (1 + recall) / 2 <= high)
    assert covered > 0.9


def test_the_temperature_is_recovered_and_stays_finite():
    logits = 2 * torch.randn(5000, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert sharpness(3 * logits, labels) == pytest.approx(1 / 3, rel=0.05)
    assert 1 < sharpness(logits[:20], logits[:20].argmax(dim=1)) < 4


@pytest.mark.parametrize("head", ["fuzzy", "anchored", "dense"])
def test_an_overconfident_model_is_calibrated_and_predicts_the_same(sample, head):
    data = replace(sample, train=sample.train.take(slice(500)))
    model = dc.fit(data, head=head, epochs=30, set_aside=200, verbose=False, device="cpu")
    raw, found = dc.Model.of(Run(data, model.record.settings, "cpu")).evaluate(data), model.evaluate(data)
    assert (raw.predictions == found.predictions).all() and found.calibration_error < 0.6 * raw.calibration_error


@pytest.mark.parametrize("zipped", [False, True])
def test_a_folder_is_labelled_and_a_bad_file_says_why(model, small, tmp_path, zipped):
    (folder := tmp_path / "new/deeper").mkdir(parents=True)
    for row, name in enumerate(["../a.png", "c.PNG"]):
        small.test.image(row).save(folder / name)
    for name in "b.jpg", ".DS_Store", "notes.txt":
        (folder / name).write_text("no image")
    shutil.copytree(folder, folder.parent / ".hidden")
    source = shutil.make_archive(tmp_path / "new", "zip", folder.parent) if zipped else folder.parent
    table = model.predict(source, probabilities=True)
    assert table.image.tolist() == ["a.png", "deeper/b.jpg", "deeper/c.PNG"]
    assert table.error.notna().tolist() == table.label.isna().tolist() == [False, True, False]
    assert "not a kind of" in table.error[1] and table.iloc[1].drop(["image", "error"]).isna().all()
    expected = model.network(model.pixels(small.test.take([0, 1]))).softmax(dim=1).detach()
    np.testing.assert_allclose(
        table.loc[[0, 2], [f"probability_{name}" for name in model.classes]], expected, atol=1e-5
    )
    (tmp_path / "empty").mkdir()
    for name, message in ("empty", "holds no images"), ("absent", "No such file"):
        with pytest.raises(ValueError, match=message):
            model.predict(tmp_path / name)


def test_predict_keeps_a_row_and_not_the_pixels_of_each_image(model, tmp_path):
    peaks = []
    for count in 400, 2400:
        for number in range(count):
            Image.new("L", (28, 28), number % 256).save(tmp_path / f"{number}.png")
        tracemalloc.start()
        model.predict(tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2000 * 28 * 28


def test_a_large_jpeg_is_decoded_once_at_a_reduced_size(tmp_path, monkeypatch):
    random, sizes, load = np.random.default_rng(0), [], ImageFile.ImageFile.load
    for number in range(8):
        (folder := tmp_path / "big" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((1800, 1350)).save(
            folder / f"{number}.jpg"
        )
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda image: (image.tile and sizes.append(image.size), load(image))[1]
    )
    model = dc.fit(data := dc.load_data(tmp_path / "big"), "lenet", epochs=1)
    model.evaluate(data)
    assert sizes == [(450, 338)] * 8 and data.size == (1350, 1800) and data.train.image(0).size == (1800, 1350)
    path = data.train.root / data.train.names[0]
    assert torch.equal(model.pixels(path), model.pixels(data.train)[:1])
    torch.testing.assert_close(model.pixels(path), model.pixels(Image.open(path)), atol=0.02, rtol=0)


def test_arrays_datasets_and_files_are_the_same_data(tree):
    files = dc.load_data(root := tree({"red": 12, "blue": 12}))
    folder = torchvision.datasets.ImageFolder(root)
    pictures, names = [image for image, _ in folder], [folder.classes[label] for label in folder.targets]
    tensors = torchvision.datasets.ImageFolder(root, torchvision.transforms.ToTensor())
    stack = np.stack(pictures)
    forms = [(folder,), (tensors,), (Subset(folder, range(24)),), (pictures, names), ((stack, pd.Series(names)),)]
    for form in [*forms, (torch.tensor(stack).permute(0, 3, 1, 2) / 255, names)]:
        data = dc.load_data(*form)
        assert (data.digest, data.classes) == (files.digest, files.classes)
    numbered = TensorDataset(torch.tensor(stack), torch.tensor(folder.targets))
    split = dc.load_data([Subset(numbered, range(0, 24, 2)), Subset(numbered, [1, 23])])
    assert split.given_split and split.counts().to_numpy().tolist() == [[6, 1], [6, 1]]


def test_a_dataset_of_mixed_sizes_trains(tree):
    root = tree({"red": 8, "blue": 8}, mixed=True)
    one, other = (dc.fit(source, "lenet", epochs=1) for source in (torchvision.datasets.ImageFolder(root), root))
    assert one.record.name == other.record.name and one.evaluate(dc.load_data(root)).accuracy == one.record.accuracy


@pytest.mark.parametrize(
    "source, message",
    [
        ((np.zeros((4, 16, 16)),), "images with their labels"),
        ((np.ones((4, 16, 16)), [0, 1]), "one label each"),
        ((np.ones((2, 16, 16)), ["a", None]), "whole numbers or names"),
        ((["a.png", "b.png"], [0, 1]), "pass a DataFrame"),
        ((TensorDataset(torch.ones(4, 16, 16)),), "must give .image, label."),
        ((TensorDataset(torch.randn(4, 3, 16, 16), torch.arange(4) % 2),), "without normalising"),
        (
            (TensorDataset(*(one.expand(10**6, *one.shape) for one in (torch.ones(3, 99, 99), torch.tensor(0)))),),
            "8 GB",
        ),
        (("pets", [0, 1]), "Only images in memory"),
    ],
)
def test_bad_data_in_memory_say_why(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dc.load_data(*source)


@pytest.mark.parametrize(
    "backbone, head", [("lenet", "fuzzy"), ("resnet20", "dense"), ("maxmin", "fuzzy"), ("test_vit", None)]
)
def test_onnx_gives_the_same_predictions(tree, tmp_path, backbone, head):
    if head is None:
        timm.models._hub.save_for_hf(timm.create_model(backbone), tmp_path / "weights", safe_serialization=True)
        backbone = f"local-dir:{tmp_path / 'weights'}"
    data = dc.load_data(tree({"red": 8, "green": 8, "blue": 8}))
    model = dc.fit(data, backbone, head, epochs=1, size=32)
    model = model if head else model.without([0], data)
    model.export_onnx(path := tmp_path / "a.onnx")
    session, expected = onnxruntime.InferenceSession(path), model.predict(data.train, probabilities=True)
    for count in 1, 7:
        (found,) = session.run(["probabilities"], {"pixels": model.pixels(data.train)[:count].cpu().numpy()})
        np.testing.assert_allclose(found, expected.iloc[:count, -3:], atol=1e-3)  # max-min has 7,200 features to round
        assert [model.classes[best] for best in found.argmax(axis=1)] == expected.label[:count].tolist()
    assert session.get_modelmeta().custom_metadata_map["classes"] == '["blue", "green", "red"]'
    assert b"site-packages" not in path.read_bytes()
