"""Where should guided backpropagation start: from the logit's value, or from +1 at the logit less the mean of all?"""

from collections.abc import Iterator

import torch

import dcnfis_lib as dc
from dcnfis_lib.experiments.case_study import AUTHORS, OURS, guided
from dcnfis_lib.experiments.notebook import definitions


def run(device: torch.device) -> Iterator[str]:
    deletion_insertion = definitions("05_medoids_and_saliency").deletion_insertion
    data = dc.load_data().validation()
    for seed in range(3):
        model = dc.fit(data, seed=seed, device=str(device), verbose=False)
        images = model.pixels(data.test)
        label, rival = model.network(images).topk(2).indices.T
        for name in AUTHORS, OURS:
            maps, rival_maps = (guided(model, images, target, name) for target in (label, rival))
            deletion, insertion = (score.mean() for score in deletion_insertion(model.network, images, maps, label))
            alike = torch.cosine_similarity(maps.flatten(1), rival_maps.flatten(1)).mean()
            scores = f"deletion {deletion:.3f}, insertion {insertion:.3f}"
            yield f"seed {seed}, {name}: {scores}, cosine with the rival's map {alike:.2f}"
