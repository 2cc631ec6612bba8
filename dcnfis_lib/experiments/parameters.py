"""Check a notebook's papermill parameters before any work starts.

papermill only warns about a name that it does not know, and passes `false` or `[1,2]` as text. So a notebook calls
`guard` before its parameters cell and `check` after it. The annotations in that cell say what is valid.
"""

import difflib
import os
import re
import types
import typing
from typing import Any, Literal

Profile = Literal["demo", "short", "paper"]


class ParameterError(ValueError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"ParameterError: {self}"]


def guard() -> None:
    """Refuse unknown names in the cell that papermill injects, before that cell runs."""
    from IPython import get_ipython

    if shell := get_ipython():

        def inspect(lines: list[str]) -> list[str]:
            if lines and lines[0].strip() == "# Parameters":
                check_names(re.findall(r"^(\S.*?) = ", "".join(lines), flags=re.MULTILINE), shell.user_ns)
            return lines

        shell.input_transformers_cleanup.append(inspect)


def check_names(names: list[str], namespace: dict[str, Any]) -> None:
    declared = _declared(namespace)
    for name in names:
        if name not in declared and not name.startswith("PAPERMILL_"):  # those come from --inject-paths
            close = difflib.get_close_matches(name.lower(), declared, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ParameterError(f"Unknown parameter {name!r}.{hint} {_valid(declared)}")


def check(namespace: dict[str, Any]) -> None:
    """Turn text into the annotated types, in place, and refuse what does not fit."""
    declared = _declared(namespace)
    for name, kind in declared.items():
        try:
            namespace[name] = convert(namespace[name], kind)
        except ValueError:
            problem = f"{name} must be {_describe(kind)}, not {namespace[name]!r}."
            if kind in (str, str | None):
                problem += " papermill reads digits as a number: pass them with -r, not -p."
            raise ParameterError(f"{problem} {_valid(declared)}") from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise ParameterError(message)


def _declared(namespace: dict[str, Any]) -> dict[str, Any]:
    return typing.get_type_hints(type("Parameters", (), {"__annotations__": namespace["__annotations__"]}), namespace)


def _valid(declared: dict[str, Any]) -> str:
    return "Valid parameters:" + "".join(f"\n  {name}: {_describe(kind)}" for name, kind in declared.items())


def convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or ValueError."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # X | None
        return None if value is None or str(value).lower() in ("none", "null") else convert(value, arguments[0])
    if origin is list:
        if isinstance(value, str):
            value = [item.strip("'\"") for item in re.split(r"[,\s]+", value.strip("[]() ")) if item]
        items = [
            convert(item, arguments[0]) for item in (value if isinstance(value, list | tuple | range) else [value])
        ]
        if items:
            return list(dict.fromkeys(items))
    elif origin is Literal:
        if value in arguments:
            return value
    elif kind is str:
        if isinstance(value, str | os.PathLike):
            return str(value)
        # papermill makes one number of 2024_01 and 202401, so only a file or folder can say which was typed.
        if type(value) in (int, float) and len(names := [n for n in os.listdir() if _reads_as(n, value)]) == 1:  # noqa: PTH208
            return names[0]
    elif kind is bool:
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
    elif type(value) in (str, kind, int):
        return kind(value)
    raise ValueError(value)


def _reads_as(name: str, number: float) -> bool:
    try:
        return type(number)(name) == number
    except ValueError:
        return False


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return f"{_describe(arguments[0])}, or None"
    if origin is list:
        return f"a list, each {_describe(arguments[0])}"
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    return {str: "text", int: "a whole number", float: "a number", bool: "true or false"}[kind]
