"""A user's own backbone and head get runs, resuming, explanations and saving."""

import copy
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import dcnfis_lib as dc
from dcnfis_lib.training import Run, loop

GAIN = {"value": 1.0}


class Net(nn.Module):
    """As tutorials write one, with `view`."""

    def __init__(self, channels=1, drop=0.1):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(channels, 6, 5, 3), nn.BatchNorm2d(6), nn.Dropout(drop)

    def forward(self, x):
        return self.drop(self.norm(self.conv(x)).relu().view(len(x), -1)) * GAIN["value"]


class Prototypes(nn.Module):
    def __init__(self, n_features, n_classes, spread=0.1):
        super().__init__()
        self.centres, self.drop = nn.Parameter(spread * torch.randn(n_classes, n_features)), nn.Dropout(0.1)

    def forward(self, x):
        return -0.1 * (self.drop(x)[:, None] - self.centres).square().sum(dim=2)


def name(data, **settings):
    return Run(data, dc.Settings(**settings)).name


@pytest.mark.parametrize("parts", [{"backbone": Net}, {"head": Prototypes}, {"backbone": Net, "head": Prototypes}])
def test_it_learns_explains_and_is_saved_without_pickle(small, tmp_path, parts):
    model, image = dc.fit(small, epochs=5, verbose=False, **parts), small.test.image(2)
    assert model.evaluate(small).accuracy == pytest.approx(model.record.accuracy) and model.record.accuracy > 0.6
    assert model.rules().images.tolist() == model.evaluate(small, "train").confusion.sum().tolist()
    model.save(path := tmp_path / "a.safetensors", thumbnails=True)
    loaded = dc.load(path, **{"backbone": "lenet", "head": dc.FuzzyHead} | parts)
    assert loaded.predict(small.test).equals(model.predict(small.test)) and loaded.record == model.record
    explanation = loaded.explain(image)
    assert explanation.figure().drawn >= 6 and (explanation.decision is None) == ("head" in parts)
    with pytest.raises(ValueError, match=r"dc.load\(path, (backbone=Net|head=Prototypes)"):
        dc.load(path)


def test_other_code_is_refused_on_loading(small, tmp_path, monkeypatch):
    dc.fit(small, Net, epochs=1, verbose=False).save(path := tmp_path / "a.safetensors")
    monkeypatch.setitem(GAIN, "value", 2.0)
    for other in Net, nn.Flatten():
        with pytest.raises(ValueError, match="trained with another backbone"):
            dc.load(path, backbone=other)


def test_it_resumes_and_leaves_the_users_module_alone(small, monkeypatch, tmp_path, capsys, same_weights):
    def interrupt(*arguments):
        if arguments[-1] == 1:
            raise KeyboardInterrupt
        return original(*arguments)

    net, original = Net(), loop.train_epoch
    before, settings = copy.deepcopy(net), dc.Settings(backbone=net, head=Prototypes, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train_epoch", interrupt)
        dc.train(small, settings)
    resumed = dc.train(small, settings)
    assert "Resuming after epoch 1" in capsys.readouterr().out and same_weights(net, before)
    monkeypatch.setenv("DCNFIS_RUNS", str(tmp_path / "other"))
    assert same_weights(resumed.network, dc.train(small, dc.Settings(epochs=2), backbone=net, head=Prototypes).network)


def test_whatever_changes_what_it_computes_makes_a_new_run(small, monkeypatch):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: g * GAIN.get("backward", 2))

    class Wrapped(Net):
        def forward(self, x):
            return Doubled.apply(super().forward(x))

    backbones = [Net, partial(Net, drop=0.2), partial(Net, drop=0.3), Wrapped, Net(), Net()]
    names = [name(small, backbone=one) for one in backbones]
    names += [name(small, head=partial(Prototypes, spread=spread)) for spread in (1, 2)]
    assert name(small, backbone=Net) == names[0] and name(small, head=dc.FuzzyHead) == name(small)
    for key, backbone in ("backward", Wrapped), ("value", Net):
        monkeypatch.setitem(GAIN, key, 3.0)
        names.append(name(small, backbone=backbone))
    assert len(set(names)) == len(names)


def test_the_name_is_the_same_in_another_process():
    script = f"""
import runpy, sys, torch, dcnfis_lib as dc
torch.set_num_threads(int(sys.argv[1]))
own = runpy.run_path({__file__!r})
print(own["name"](dc.load_data(), backbone=own["Net"], head=own["Prototypes"]))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script, threads]) for threads in "12")
    assert first == second and first.startswith(b"own_Net-own_Prototypes")


def test_frozen_backbones_without_weights_do_not_share_features(small):
    for pool in nn.AvgPool2d(2), nn.MaxPool2d(2):
        model = dc.fit(small, nn.Sequential(pool, nn.Flatten()), epochs=1, frozen=True, verbose=False)
        torch.testing.assert_close(model.cached_features(small.train), model.features(small.train))


def test_a_subclass_has_clauses_only_if_they_are_its_whole_decision(small):
    class Wider(dc.FuzzyHead):
        def __init__(self, n_features, n_classes):
            super().__init__(n_features, n_classes)
            self.beta.data.fill_(0.5)

    class Negated(dc.FuzzyHead):
        def forward(self, x):
            return -super().forward(x)

    assert dc.fit(small, head=Wider, epochs=1, verbose=False).if_then("Bag").startswith("IF")
    with pytest.raises(ValueError, match="Negated has no Gaussian clauses"):
        dc.fit(small, head=Negated, epochs=1, verbose=False).if_then("Bag")


class Awkward(nn.Module):
    """It keeps an output, works through a closure and a hook, and has a lazy layer."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.kept = nn.Conv2d(1, 4, 7, 7), nn.LazyBatchNorm2d(), {}
        self.block = lambda x: self.norm(self.conv(x))
        self.norm.register_forward_hook(lambda module, inputs, output: self.kept.update(maps=output))

    def forward(self, x):
        self.maps = self.block(x)
        return self.kept["maps"].flatten(1)


def test_closures_hooks_and_kept_outputs_train_from_a_class_and_are_refused_in_a_copy(small, tmp_path):
    def head(n_features, n_classes):
        return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(n_features, n_classes))

    model = dc.fit(small, Awkward, head, epochs=1, verbose=False)
    untrained = dc.Settings(backbone=Awkward).network(small).features.backbone
    assert not torch.equal(model.network.features.backbone.conv.weight, untrained.conv.weight)
    assert untrained.norm.num_batches_tracked == 0 and model.explain(small.test.image(0)).saliency.std() > 0
    model.save(path := tmp_path / "a.safetensors")
    assert dc.load(path, backbone=Awkward, head=head).predict(small.test).equals(model.predict(small.test))
    with pytest.raises(ValueError, match="pass its class"):
        dc.fit(small, untrained)


def test_a_function_that_wraps_the_users_layers_does_not_share_them(small, same_weights):
    before = copy.deepcopy(net := Net())
    first, second = (dc.fit(small, lambda: nn.Sequential(net), head, epochs=1) for head in ("dense", "fuzzy"))
    assert same_weights(net, before) and not same_weights(first.network.features, second.network.features)


def test_a_penalty_is_added_once_for_each_image(small):
    class Taxed(Prototypes):
        def __init__(self, n_features, n_classes, shape=(-1,)):
            super().__init__(n_features, n_classes)
            self.shape = shape

        def penalty(self, x, labels):
            return x.new_ones(len(x)).view(self.shape)

    plain, taxed = (dc.fit(small, head=head, epochs=1).record.history[0] for head in (Prototypes, Taxed))
    assert taxed["train_loss"] == pytest.approx(plain["train_loss"] + 1, abs=1e-4)
    with pytest.raises(ValueError, match="penalty must give"):
        dc.fit(small, head=partial(Taxed, shape=(-1, 1)))


def test_an_attribute_that_acts_later_makes_a_new_run(small):
    class Later(Net):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.steps = factor, 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x) * (self.factor if self.steps > 50 else 1)

    assert name(small, backbone=partial(Later, 1)) != name(small, backbone=partial(Later, 9))


def test_the_images_suit_the_module(small):
    for colour in Net(channels=3), partial(Net, channels=3):
        assert dc.Settings(backbone=colour).format(small).shape == (3, 28, 28)
    made = dc.Settings(backbone=lambda channels, height, width: Net(channels), size=20).network(small)
    assert made.n_features == 6 * 6 * 6


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"backbone": nn.Conv2d(1, 2, 3)}, "a row for each image.*1, 2, 26, 26"),
        ({"backbone": nn.Linear(5, 2)}, "cannot take 28x28"),
        ({"backbone": lambda width: nn.Linear(width, 2)}, "must return an nn.Module"),
        ({"backbone": 3}, "backbone should be"),
        ({"head": nn.Linear(120, 10)}, "Pass the head's class"),
        ({"head": lambda features, classes: nn.Linear(features, 3)}, r"must give \[batch, 10\]"),
    ],
)
def test_parts_that_do_not_fit_are_refused(small, parts, message):
    with pytest.raises(ValueError, match=message):
        dc.fit(small, **parts)


def test_a_function_that_makes_a_backbone_need_not_be_hashable(small):
    @dataclass
    class Maker:
        def __call__(self):
            return nn.Flatten()

    assert dc.fit(small, Maker(), epochs=1, verbose=False).network.n_features == 28 * 28
