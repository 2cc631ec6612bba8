"""Which images a model was trained on, so that it is never scored on them as if they were new."""

from dataclasses import replace

import numpy as np

from .data.dataset import HELD_OUT, Data, Split
from .data.sources import PUBLIC
from .training.records import Record


def recovered(record: Record, data: Data) -> np.ndarray | None:
    """The hashes of a run's training images, if these are its data. Model files before format 3 do not hold them."""
    if record.data["digest"] in data.digests:
        return data.train.hashes
    if data.given_split:
        return None
    whole = data.train.joined(data.test)
    out = replace(whole, groups=whole.hashes).sample(HELD_OUT)  # the split that those files were trained on
    then = replace(data, train=whole.take(~out), test=whole.take(out))
    return then.train.hashes if then.digest == record.data["digest"] else None


def unseen(record: Record, trained: np.ndarray | None, data: Data, whole: bool) -> Split:
    """The held-out images, or the `whole` data set, less the training images, their copies and their groups."""
    if data.name in PUBLIC and data.digest == record.data["digest"]:
        return data.test  # a published test set is scored as it is
    if trained is None and (trained := recovered(record, data)) is None:
        if data.name == record.data["name"] and not data.given_split:
            raise ValueError(
                f"{data.name} has changed since the model was trained on it, and the model's file is too old to say "
                "which images it saw. Score a folder of new images, or pass split='all' to score these regardless."
            )
        trained = np.empty(0, "i8")
    known = np.concatenate([part.groups[np.isin(part.hashes, trained)] for part in (data.train, data.test)])
    scored = data.train.joined(data.test) if whole else data.test
    if (seen := np.isin(scored.groups, known)).all():
        raise ValueError(
            f"The model was trained on all of these images of {data.name}, or on their copies or groups, so none is "
            "held out. Pass split='all' to score them regardless."
        )
    return scored.take(~seen)


def training_split(record: Record, trained: np.ndarray | None, classes: list[str], data: Data) -> Split:
    """The model's training images among these data, which may have grown or been split anew."""
    if record.data["digest"] in data.digests:
        return data.train
    trained, whole = recovered(record, data) if trained is None else trained, data.train.joined(data.test)
    if trained is None or data.classes != classes or not np.isin(trained, whole.hashes).all():
        raise ValueError(f"The model was not trained on {data.name}: these are other images, or only some of its own.")
    return whole.take(np.isin(whole.hashes, trained))
