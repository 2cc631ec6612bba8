"""What every notebook needs: a check of its parameters before any work starts, and another notebook's definitions.

papermill only warns about a name that it does not know, and passes `false` or `[1,2]` as text. So a notebook calls
`guard` before its parameters cell and `check` after it. The annotations in that cell say what is valid.
"""

import ast
import difflib
import json
import os
import re
import sys
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from .. import files
from ..messages import Plain, checked

Profile = Literal["demo", "short", "paper"]


class ParameterError(Plain, ValueError):
    pass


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
    """`value` as a `kind`, or ValueError. Beyond pydantic's conversions, it reads "none", and lists typed as text."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # X | None
        return None if str(value).lower() in ("none", "null") else convert(value, arguments[0])
    if origin is list:
        items = re.findall(r"[^\s,'\"\[\]()]+", value) if isinstance(value, str) else value
        items = [convert(item, arguments[0]) for item in (items if isinstance(items, Iterable) else [items])]
        return checked("", list(dict.fromkeys(items)), Annotated[list, Field(min_length=1)])
    if kind is str and type(value) in (int, float):
        # papermill makes one number of 2024_01 and 202401, so only a file or folder can say which was typed.
        (value,) = (name for name in os.listdir() if _reads_as(name, value))  # noqa: PTH208
    return checked("", os.fspath(value) if isinstance(value, Path) else value, kind, strict=isinstance(value, bool))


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


def definitions(name: str) -> Any:
    """A notebook's cells tagged "definitions" and the imports that they use, as it was last saved, run as a module.

    So a recipe or a measure stands once, in the notebook that explains it, and others can still use it.
    """
    path, module = files.home() / "notebooks" / f"{name}.ipynb", types.ModuleType(name)
    cells = [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    tagged = [cell for cell in cells if "definitions" in cell["metadata"].get("tags", [])]
    first, *bodies = (ast.parse("".join(cell["source"])).body for cell in [cells[0], *tagged])
    used = {node.id for body in bodies for one in body for node in ast.walk(one) if isinstance(node, ast.Name)}
    imports: list[ast.stmt] = [
        one
        for one in first
        if isinstance(one, ast.Import | ast.ImportFrom)
        and {alias.asname or alias.name.partition(".")[0] for alias in one.names} & (used | {"annotations"})
    ]
    sys.modules[name] = module  # torch.compile finds a class's globals by its module's name
    for body in imports, *bodies:
        exec(compile(ast.Module(body, []), f"<{name}>", "exec"), vars(module))
    return module
