"""A line for each epoch, and a bar once an epoch has lasted a while. Both go to stdout, which notebooks keep clean."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
MOST_LINES = 10  # where epochs are quick


def duration(seconds: float) -> str:
    for unit, size, up_to in ("s", 1, 90), ("min", 60, 90 * 60), ("h", 3600, 48 * 3600):
        if seconds < up_to:
            return f"{seconds / size:.{int(unit == 'h')}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def bar(items: Iterable[T], title: str, total: int, show: bool = True) -> Iterable[T]:
    # A log keeps every refresh, so only a terminal gets frequent ones.
    pause = 1 if sys.stdout.isatty() else 15
    return tqdm(items, title, total, leave=False, file=sys.stdout, delay=pause, mininterval=pause, disable=not show)


def report(history: list[dict[str, float]], epochs: int) -> None:
    last, done = history[-1], len(history)
    if last["seconds"] < 2 and done not in (1, epochs) and done % -(-epochs // MOST_LINES):
        return
    left = f"{duration(last['seconds'] * (epochs - done))} left" if done < epochs else "done"
    print(
        f"epoch {done:{len(str(epochs))}}/{epochs}  loss {last['train_loss']:.3f}  "
        f"train {last['train_accuracy']:6.2%}  held out {last['test_accuracy']:6.2%}  {left}",
        flush=True,
    )
