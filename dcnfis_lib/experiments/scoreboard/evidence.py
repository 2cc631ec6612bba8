"""What verdicts rest on: the committed results, and the user's own."""

from collections.abc import Iterator

import pandas as pd

from ... import files
from ...training.records import Record
from .. import measurements, recorded


def records() -> list[Record]:
    return list({record.name: record for record in recorded.records() + recorded.live()}.values())


def measured(topic: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """(profile, rows). A user's measurement stands in for the committed one of the same thing."""
    own = [one for one in measurements.within(files.runs_folder(), topic) if recorded.improves(one)]
    found = {one.name: one for one in measurements.within(recorded.folder(), topic) + own}.values()
    for profile in sorted({one.about["profile"] for one in found}, reverse=True):
        yield profile, pd.concat([one.table for one in found if one.about["profile"] == profile], ignore_index=True)
