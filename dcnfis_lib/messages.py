"""What the library tells its user: why a value is refused, how far long work has come, and how to resume it."""

import difflib
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm

MOST_LINES = 10  # where epochs are quick
SILENT = ContextVar("silent", default=False)
_adapter = cache(TypeAdapter)


class Plain(BaseException):
    """An exception that IPython shows as its message alone, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Stopped(Plain, KeyboardInterrupt):
    pass


def checked(name: str, value: object, kind: Any, strict: bool = True) -> Any:
    """`value` as pydantic reads it for the type `kind`, or a ValueError in one sentence."""
    try:
        return _adapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        raise ValueError(f"{name} {error.errors()[0]['msg'].partition(' ')[2]}, not {value!r}.") from None


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown {name} {value!r}.{hint} Valid: {', '.join(choices)}.")


def some(lines: list[str], most: int = 20) -> str:
    """The first lines of a long list, indented for a message."""
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in lines[:most] + more)


def duration(seconds: float) -> str:
    for unit, size, up_to in ("s", 1, 90), ("min", 60, 90 * 60), ("h", 3600, 48 * 3600):
        if seconds < up_to:
            return f"{seconds / size:.{int(unit == 'h')}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


@contextmanager
def resumable(verbose: bool = True) -> Iterator[None]:
    """Long work, which shows progress if `verbose`. An interruption prints one line in place of a traceback."""
    token = SILENT.set(SILENT.get() or not verbose)
    try:
        yield
    except KeyboardInterrupt:
        hook = sys.excepthook  # a script's counterpart of `Plain`
        sys.excepthook = lambda *found: print(found[1], file=sys.stderr) if found[0] is Stopped else hook(*found)
        raise Stopped("Stopped. Run the same cell or command again to resume after the last whole epoch.") from None
    finally:
        SILENT.reset(token)


def _heard() -> bool:
    return not SILENT.get() and os.environ.get("RANK", "0") == "0"  # under torchrun, only the first process speaks


def say(line: str) -> None:
    if _heard():
        print(line, flush=True)


def bar[T](items: Iterable[T], title: str, total: int) -> Iterable[T]:
    """A progress bar that appears after two seconds, on stdout, which notebooks do not show as an error."""
    if not _heard():
        return items
    watched = sys.stdout.isatty() or "JPY_SESSION_NAME" in os.environ  # a log would keep every refresh
    return tqdm(items, title, total, leave=False, file=sys.stdout, delay=2, mininterval=1 if watched else 15)


def report(history: list[dict[str, float]], epochs: int) -> None:
    last, done = history[-1], len(history)
    if last["seconds"] < 2 and done not in (1, epochs) and done % -(-epochs // MOST_LINES):
        return
    left = f"{duration(last['seconds'] * (epochs - done))} left" if done < epochs else "done"
    say(
        f"epoch {done:{len(str(epochs))}}/{epochs}  loss {last['train_loss']:.3f}  "
        f"train {last['train_accuracy']:6.2%}  held out {last['test_accuracy']:6.2%}  {left}"
    )
