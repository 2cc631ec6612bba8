import gzip
import pickle
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torchvision

from dcnfis_lib import data as sources
from dcnfis_lib import load_data

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 256, (30, 16, 16), dtype=np.uint8), np.arange(30, dtype=np.uint8) % 3
KERAS = {"x_train": X[:21], "y_train": Y[:21], "x_test": X[21:], "y_test": Y[21:]}


@pytest.fixture
def npz(tmp_path):
    def load(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return load_data(tmp_path / "a.npz")

    return load


def write_idx(folder, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    names = "train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"
    for name, array in zip(names, KERAS.values(), strict=True):
        content = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()
        (folder / f"{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return folder


def test_the_bundled_sample(sample):
    assert repr(sample) == "fashion-sample: 10,000 training and 2,000 held-out images, 10 classes, 28x28, grey"
    assert sample.train.labels[:6].tolist() == sample.test.labels[:1].tolist() + [0, 0, 3, 0, 2]
    assert sample.classes[9] == "Ankle boot"


def test_layouts_and_orders_of_one_data_set_share_a_digest(npz, tmp_path):
    order = RANDOM.permutation(21)
    forms = [
        npz(train_images=X[:21], train_labels=Y[:21, None], test_images=X[21:], test_labels=Y[21:, None]),
        npz(**KERAS | {"x_train": X[order], "y_train": Y[order]}),
        npz(**KERAS | {"x_train": X[:21, None] / 255, "x_test": X[21:, None] / 255}),
        npz(**KERAS | {"y_train": Y[:21] + 1.0, "y_test": Y[21:] + 1.0}),
        npz(x_train=X[:21].astype("u2"), y_train=Y[:21], x_valid=X[21:].astype("u2"), y_valid=Y[21:]),
        load_data(write_idx(tmp_path / "plain")),
        load_data(write_idx(tmp_path / "deep/MNIST/raw").parents[1]),
        load_data(shutil.make_archive(tmp_path / "idx", "zip", tmp_path / "deep")),
        load_data(write_idx(tmp_path / "zipped", ".gz")),
    ]
    assert {data.digest for data in forms} == {npz(**KERAS).digest}
    assert npz(**KERAS | {"y_train": np.roll(Y[:21], 1)}).digest != forms[0].digest


def test_unused_arrays_are_named(npz):
    with pytest.warns(match="not used: x_dev"):
        npz(**KERAS, x_dev=X)


def test_names_of_classes(npz):
    assert npz(x=X, y=np.array(["owl", "cat", "dog"])[Y]).classes == ["cat", "dog", "owl"]
    spellings = np.array(["caf\u00e9".encode(), "cafe\u0301".encode(), "猫".encode()])
    assert npz(x=X, y=spellings[Y]).classes == ["caf\u00e9", "猫"]
    assert npz(x=X, y=Y, classes=["owl", "cat", "dog"]).classes == ["owl", "cat", "dog"]


@pytest.mark.parametrize(
    "arrays, message",
    [
        (KERAS | {"y_train": np.array([{}] * 21)}, "Python objects"),
        (KERAS | {"y_train": np.eye(3)[Y[:21]]}, "one-hot"),
        (KERAS | {"y_train": Y[:20]}, "one label each"),
        (KERAS | {"y_test": Y[21:] + 1}, r"(?s)no training image.*'3', as in test\[2\]"),
        (KERAS | {"x_test": X[21:, :8]}, "differ in shape"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "both x_test and y_test"),
        (KERAS | {"x_train": X[:21] * 1.0, "x_test": X[21:] / 255}, "two scales: its test images reach 1"),
        (KERAS | {"x_test": X[21:] // 128}, "two scales"),
        ({"x": X - 127.5, "y": Y}, "without normalising"),
        ({"x": X // 32, "y": Y}, "nearly black"),
        ({"x": X.reshape(30, -1), "y": Y}, "An image is"),
        ({"x": X, "y": np.array([b"caf\xe9", b"a", b"b"])[Y]}, "not UTF-8"),
        (KERAS | {"x_test": X[:0], "y_test": Y[:0]}, "test split is empty"),
        (KERAS | {"classes": ["a", "b", "a"]}, "same name"),
        ({"pictures": X}, "holds pictures. Expected x_train"),
    ],
)
def test_bad_arrays_say_why(npz, arrays, message):
    with pytest.raises(ValueError, match=message):
        npz(**arrays)


def test_an_unknown_source_lists_the_names():
    with pytest.raises(FileNotFoundError, match="fashion-sample, mnist, fashion-mnist, cifar10, cifar100"):
        load_data("minst")


def test_a_local_copy_serves_a_name_only_if_complete(tmp_path, monkeypatch):
    write_idx(tmp_path / "data/mnist", ".gz")
    with pytest.raises(ValueError, match="not the complete mnist"):
        load_data("MNIST")
    monkeypatch.setitem(sources.STANDARD, "mnist", replace(sources.STANDARD["mnist"], sizes=(21, 9, 3, 1)))
    assert np.array_equal(load_data("MNIST").train.pixels[..., 0], X[:21])


def test_download_goes_through_torchvision(monkeypatch, npz):
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", lambda self: write_idx(Path(self.raw_folder)))
    assert load_data("mnist").digest == npz(**KERAS).digest


def test_downloaded_fashion_mnist_has_our_class_names(monkeypatch, sample, tmp_path):
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "download", lambda self: write_idx(Path(self.raw_folder)))
    assert sources._download("fashion-mnist", tmp_path).classes == sample.classes[:3]


def test_cifar_as_torchvision_unpacks_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    (folder := tmp_path / "cifar100/cifar-100-python").mkdir(parents=True)
    pixels = RANDOM.integers(0, 256, (4, 3, 32, 32), dtype=np.uint8)
    for name in "train", "test":
        (folder / name).write_bytes(pickle.dumps({"data": pixels.reshape(4, -1), "fine_labels": [0, 1, 1, 0]}))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bee"]}))
    data = load_data(folder)
    assert load_data(folder.parent).digest == data.digest
    assert data.classes == ["apple", "bee"] and np.array_equal(data.train.pixels, pixels.transpose(0, 2, 3, 1))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(self):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    with pytest.raises(FileNotFoundError, match="put a copy.*no network"):
        load_data("CIFAR-10")


def test_validation_is_cut_from_training_alone(small):
    tuning = small.validation()
    assert sorted([*tuning.train.names, *tuning.test.names]) == sorted(small.train.names)
