"""Records as Table III."""

from collections.abc import Iterable

import pandas as pd

from ..data.imagenet import NAME, SIZES
from ..progress import duration
from ..training.records import Record
from . import costs, imagenet, protocols, published
from .imagenet import END_TO_END, FINE_TUNING
from .published import HEADS
from .statistics import spread

GROUP = ["source", "what", "stage", "epoch"]
REAL = "xception on imagenet, paper"


def describe(record: Record) -> str:
    """What a run was, and so whether it may be read as an ImageNet result."""
    name, backbone = record.data["name"], record.settings.backbone
    rehearsal = name.endswith("-rehearsal")
    profiles = ["demo"] if rehearsal else ["short", "paper"]
    protocol = protocols.nearest(record, {p: imagenet.settings(p, _stage(record), backbone) for p in profiles})
    caveat = "REHEARSAL, no ImageNet result: " if rehearsal else "" if name == NAME else "Not Table III: "
    return f"{caveat}{backbone} on {name.removesuffix('-rehearsal')}, {protocol}"


def runs(source: str, records: Iterable[Record]) -> pd.DataFrame:
    """A row for each run at each epoch that Table III reports: end to end, those are 1/2, 3/4 and all of the way."""
    rows = []
    for record in records:
        stage, settings = _stage(record), record.settings
        for quarters in (4,) if stage == FINE_TUNING else (2, 3, 4):
            if epoch := settings.epochs * quarters // 4:
                scores = [100 * record.history[epoch - 1][f"test_{name}"] for name in ("accuracy", "top5")]
                rows.append([source, describe(record), stage, epoch, settings.head, settings.seed, *scores])
    return pd.DataFrame(rows, columns=[*GROUP, "head", "seed", "top-1", "top-5"]).drop_duplicates()


def belongs(record: Record) -> bool:
    """Whether a committed record is one of these experiments'."""
    return record.settings.frozen or record.settings.schedule == "imagenet-extended"


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """Published figures, then ours: mean ± standard deviation (seeds), in percent."""
    paper, rows = published.table_iii(), {}
    for (stage, epoch), row in paper.iterrows():
        rows["published", REAL, stage, epoch] = {f"{head} top-1": f"{row[head]:.2f}" for head in HEADS}
    for stage, epoch in paper.index:
        rows["recorded", REAL, stage, epoch] = {f"{head} top-1": "not run" for head in HEADS}
    for key, group in table.groupby(GROUP, sort=False):
        scores = {
            f"{head} {top}": spread(seeds[top]) for head, seeds in group.groupby("head") for top in ("top-1", "top-5")
        }
        rows[key] = rows.get(key, {}) | scores
    columns = [f"{head} {top}" for top in ("top-1", "top-5") for head in HEADS]
    cells = [[row.get(column, "") for column in columns] for row in rows.values()]
    return pd.DataFrame(cells, pd.MultiIndex.from_tuples(list(rows), names=GROUP), columns)


def cost() -> pd.DataFrame:
    """What each stage takes for one head on ILSVRC, from measured speed."""
    speeds, sizes = costs.measured().loc[NAME], SIZES[:2]
    whole, head = speeds.images_per_second[["xception", "frozen xception"]]
    times = {}
    for profile in "short", "paper":
        frozen, trained = (imagenet.settings(profile, stage).epochs for stage in imagenet.STAGES)
        times[profile] = [
            duration(costs.SCORING * sum(sizes) / whole + costs.run_seconds(head, frozen, *sizes)),
            duration(costs.run_seconds(whole, trained, *sizes)),
        ]
    return pd.DataFrame(times, pd.Index(imagenet.STAGES, name=speeds.hardware.iloc[0]))


def _stage(record: Record) -> str:
    return FINE_TUNING if record.settings.frozen else END_TO_END
