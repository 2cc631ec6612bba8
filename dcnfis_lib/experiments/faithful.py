"""Do a model's rules make its decisions, and sit in its data? The measures of notebook 09."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.dataset import Data
from ..explaining import geometry
from ..explaining.faithfulness import correlation
from ..model import Inputs, Model
from ..models.heads import RuleHead
from .case_study import Study

# The aims for the anchored head: points of accuracy below the dense head, class radii, and AUROC.
MOST_LOSS, MOST_OFFSET, LEAST_AUROC = 0.2, 0.3, 0.95


def measure(models: Sequence[Model], data: Data, foreign: Inputs | None = None) -> pd.DataFrame:
    """One row for each model of one backbone. `foreign` images are of none of the classes."""
    rows, medoids = [], []
    for model in models:
        study, settings = Study(model, data.train), model.record.settings
        row = {"data": data.name, "backbone": settings.backbone, "head": settings.head, "seed": settings.seed}
        with torch.no_grad():
            rows.append(row | {"accuracy": 100 * model.record.accuracy} | _of_rules(study, data))
            if foreign is not None:
                rows[-1] |= _novelty(study, model.cached_features(data.test), model.features(foreign))
        medoids.append(study.rule_medoids if isinstance(model.head, RuleHead) else {})
    table = pd.DataFrame(rows)
    for place, own in enumerate(medoids):
        siblings = table.index[(table["head"] == table["head"][place]) & (table.index != place)]
        if pairs := [(own[rule], medoids[other][rule]) for other in siblings for rule in own.keys() & medoids[other]]:
            images = (models[place].pixels(data.train.take(list(side))) for side in zip(*pairs, strict=True))
            table.loc[place, "medoid likeness"] = correlation(*images).mean().item()
            table.loc[place, "same medoid"] = np.mean([one == other for one, other in pairs])
    return table.set_index(["data", "backbone", "head", "seed"])


def _of_rules(study: Study, data: Data) -> dict[str, float]:
    if not isinstance(head := study.model.head, RuleHead):
        return {}
    x, labels = study.model.cached_features(data.test), torch.tensor(data.train.labels, device=study.model.device)
    return {
        "agreement": (head.firing(x).argmax(dim=1) == head(x).argmax(dim=1)).float().mean().item(),
        "centre offset": geometry.centre_offsets(head, study.features, labels).mean().item(),
        "fitting medoids": study.fitting_medoids / len(data.classes),
    }


def _novelty(study: Study, *features: Tensor) -> dict[str, float]:
    """AUROCs of familiar against foreign features."""
    head, labels = study.model.head, torch.tensor(study.train.labels)
    if isinstance(head, RuleHead):
        return {"AUROC, firing": geometry.auroc(*(head.firing(x).amax(dim=1) for x in features))}
    return {
        "AUROC, softmax": geometry.auroc(*(head(x).cpu().double().softmax(dim=1).amax(dim=1) for x in features)),
        "AUROC, Mahalanobis": geometry.auroc(*(-geometry.mahalanobis(study.features, labels, x) for x in features)),
    }
