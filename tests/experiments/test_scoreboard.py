from dataclasses import replace

import pandas as pd
import pytest

from dcnfis_lib import files
from dcnfis_lib.experiments import case_study, imagenet, measurements, protocols, recorded, scoreboard
from dcnfis_lib.experiments.scoreboard import cost
from dcnfis_lib.experiments.scoreboard.verdicts import DRAWN, NO, NOT_RUN, OPEN, YES, reaches
from dcnfis_lib.models.heads import FuzzyHead


def verdicts(text):
    claims = scoreboard.claims()
    return claims.verdict[claims.claim.str.contains(text, regex=False)].tolist()


@pytest.mark.parametrize("ours, verdict", [([89.6], YES), ([89.4], OPEN), ([89, 89.8], OPEN), ([88, 88.1, 88.2], NO)])
def test_reaching_an_accuracy(ours, verdict):
    assert reaches(pd.Series(ours), 90, 0.5) == verdict


def test_every_table_and_figure_is_listed_even_with_no_results(tmp_path, monkeypatch):
    places = set(scoreboard.claims()["where"])
    assert places >= {"Table I", "Table II", "Table III", "Tables IV, V", "FRNN Table 1", "Figures 3, 4"}
    assert places >= {f"Figure {n}" for n in (1, 2, *range(5, 13))} | {f"FRNN Figure {n}" for n in (1, 2, 3)}
    monkeypatch.setattr(files, "home", lambda: tmp_path)
    empty = scoreboard.claims()
    assert set(empty["where"]) == places and set(empty.verdict[empty.basis != "counted"]) == {NOT_RUN}


def test_a_users_runs_change_the_verdicts(runs):
    like = next(record for record in recorded.records() if record.data["name"] == "cifar10")
    assert verdicts("wrn-28-10 on cifar10") == [NOT_RUN] * 3
    for seed in range(3):
        for head, accuracy in ("dense", 0.967), ("fuzzy", 0.95 + seed / 1000):
            settings = protocols.settings("short", "cifar10", "wrn-28-10", head=head, seed=seed, precision="fp32")
            record = replace(like, name=f"{head}{seed}", settings=settings, history=[{"test_accuracy": accuracy}])
            record.write(runs / record.name / "record.json")
    assert verdicts("wrn-28-10 on cifar10") == [YES, NO, NO]
    assert verdicts("does not reduce accuracy") == [OPEN]
    summary = scoreboard.summary(scoreboard.claims())
    assert "inconclusive" in summary[0] and "7 of Table I's 10" in summary[0]
    assert summary[3].startswith("**Does not hold") and "Wide ResNets (fails 2 of 3 tests)" in summary[3]


def test_pictures_and_our_own_checks_are_not_counted_for_or_against_a_paper():
    claims = scoreboard.claims()
    assert set(claims.verdict[claims.ours.str.endswith(".png")]) == {DRAWN}
    assert set(claims.whose[claims.claim.str.startswith("lenet: ")]) == {"ours"}
    failing = set(claims.gist[(claims.whose == "ours") & (claims.verdict == NO)])
    lines = scoreboard.summary(claims)
    assert len(lines) <= 10 and failing and all(gist in lines[7] and gist not in lines[3] for gist in failing)
    assert all((files.home() / "notebooks" / f"{name}.ipynb").exists() for name in claims.notebook)


def test_a_measurement_of_a_smoothed_model_is_no_evidence():
    before, worse = scoreboard.claims(), recorded.table("separation").assign(silhouette=0.0)
    smoothed = next(record for record in recorded.records() if record.settings.label_smoothing)
    measurements.keep("separation", worse, [smoothed], profile="short")
    assert scoreboard.claims().equals(before)


def test_a_users_imagenet_runs_settle_whether_fuzzy_beats_dense(runs):
    like = next(record for record in recorded.records() if record.settings.frozen)
    experiment = imagenet.Experiment("paper", "ILSVRC", "xception", ["end-to-end"], ["dense"], [0], {}, "cpu")
    assert verdicts("epoch 400: fuzzy beats dense") == [NOT_RUN]
    for seed in range(3):
        for head, top in ("dense", 0.75), ("fuzzy", 0.7 + seed / 1000):
            settings = replace(experiment.settings("end-to-end"), head=head, seed=seed, precision="fp32")
            history, data = [{"test_accuracy": top, "test_top5": 0.9}] * 400, like.data | {"name": "imagenet"}
            record = replace(like, name=f"{head}{seed}", settings=settings, history=history, data=data)
            record.write(runs / record.name / "record.json")
    assert verdicts("epoch 400: fuzzy beats dense") == [NO]


def test_the_heads_operations_are_counted_in_full():
    assert cost._flops(FuzzyHead(7, 3), 7) == 2 * (2 * 7 * 3)  # x and its square, each times a matrix


def test_a_users_measurement_replaces_ours_and_is_published_only_from_committed_code(runs, tmp_path, monkeypatch):
    assert verdicts("Features separate") == [YES]
    worse = recorded.table("separation").set_index("space").rename({"pixels": "features", "features": "pixels"})
    monkeypatch.setattr(measurements.records, "code_state", lambda: {"commit": "abc", "modified": True})
    measurements.keep("separation", worse, [], profile="short")
    assert verdicts("Features separate") == [NO]
    monkeypatch.setattr(files, "home", lambda: tmp_path)
    with pytest.raises(ValueError, match="uncommitted"):
        recorded.publish()


def test_every_committed_measurement_rests_on_committed_runs():
    names, found = {record.name for record in recorded.records()}, measurements.within(recorded.folder())
    assert found and all(one.committed and len(one.table) and set(one.runs) <= names for one in found)


def test_sleeveless_tops_are_found_in_a_reordered_copy(sample):
    reordered = sample.train.take(slice(None, None, -1))
    assert (9999 - case_study.sleeveless(reordered)).tolist() == list(case_study.SLEEVELESS)


def test_a_smaller_trial_does_not_replace_a_larger_measurement():
    before = scoreboard.claims()
    measurements.keep("rise", recorded.table("rise").assign(n=8, high=-1), [], profile="short")
    assert scoreboard.claims().equals(before)


def test_partial_and_repeated_results_do_not_break_it(runs):
    before = scoreboard.claims()
    measurements.keep("ghost", recorded.table("ghost").query("backbone == 'lenet'"), [], profile="paper")
    measurements.keep("clustering", recorded.table("clustering"), [], profile="short", backbone="another")
    like = case_study.shipped().record
    replace(like, name="a", settings=replace(like.settings, precision="fp32")).write(runs / "a/record.json")
    after = scoreboard.claims()
    assert len(after) == len(before) + 4  # LeNet's four claims under `paper`. A seed in two precisions counts once
    assert after[after["where"] == "Table II"].ours.tolist() == before[before["where"] == "Table II"].ours.tolist()
