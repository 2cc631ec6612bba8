"""nbval can only fail where a notebook gives it something to compare."""

import ast
import re
from pathlib import Path

import nbformat
import papermill
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def test_it_was_executed_and_guards_its_parameters(path):
    cells = code(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "notebook.guard()" in cells[0].source and cells[1].metadata.tags == ["parameters"]
    assert cells[2].source.startswith("notebook.check(globals())")
    assert len(papermill.inspect_notebook(path)) == len(cells[1].source.splitlines())


def test_every_cell_is_compared_or_asserts(path):
    for cell in code(path):
        asserts = any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(cell.source)))
        assert asserts or "nbval-ignore-output" not in cell.metadata.get("tags", []), cell.source
        assert not re.search(r"assert (complete|profile [!=]= \S+) or", cell.source)


def test_its_stored_figures_are_drawn_and_its_stored_verdicts_are_the_recorded_ones(path):
    text = path.read_text(encoding="utf-8")
    assert "<Figure: 0 panels" not in text and "These differ from" not in text and '"stderr"' not in text


def test_it_links_to_the_next(path):
    following = NOTEBOOKS[(NOTEBOOKS.index(path) + 1) % len(NOTEBOOKS)]
    assert f"]({following.name})" in nbformat.read(path, as_version=4).cells[-1].source
