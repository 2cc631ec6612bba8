"""Checks on settings that people type."""

import difflib
from collections.abc import Collection


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown {name} {value!r}.{hint} Valid: {', '.join(choices)}.")


def within(name: str, value: object, low: float, high: float = float("inf"), whole: bool = False) -> None:
    kinds = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        bounds = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise ValueError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def some(lines: list[str], most: int = 20) -> str:
    """The first lines of a long list, indented for a message."""
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in lines[:most] + more)
