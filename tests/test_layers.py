import ast
from importlib.util import resolve_name

from dcnfis_lib.files import PACKAGE

BELOW = {"models": set(), "data": set(), "training": {"models", "data"}, "explaining": {"models", "data"}}


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)


def test_imports_run_downward():
    for layer, below in BELOW.items():
        used = {name[1] for path in (PACKAGE / layer).glob("*.py") for name in imports(path) if name[0] == PACKAGE.name}
        assert used and used <= {layer, "checks", "files", "progress"} | below


def test_only_plots_import_matplotlib():
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if any(n[0] == "matplotlib" for n in imports(path))}
    assert users == {"plots"}
