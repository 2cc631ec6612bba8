"""Do a model's rules make its decisions, and sit in its data? The measures of notebook 09."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from ..data.dataset import Data
from ..explaining import geometry
from ..explaining.faithfulness import correlation
from ..model import Model
from ..models.heads import RuleHead
from .case_study import Study

# The aims for the anchored head: points of accuracy below the dense head, and class radii.
MOST_LOSS, MOST_OFFSET = 0.2, 0.3


def measure(models: Sequence[Model], data: Data) -> pd.DataFrame:
    """One row for each model of one backbone."""
    rows, medoids = [], []
    for model in models:
        study, settings = Study(model, data.train), model.record.settings
        row = {"data": data.name, "backbone": settings.backbone, "head": settings.head, "seed": settings.seed}
        with torch.no_grad():
            rows.append(row | {"accuracy": 100 * model.record.accuracy} | _of_rules(study, data))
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
