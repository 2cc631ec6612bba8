import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from dcnfis_lib.files import PACKAGE

BELOW = {"models": set(), "data": set(), "training": {"models", "data"}, "explaining": {"models", "data"}}


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)


def test_imports_run_downward():
    for layer, below in BELOW.items():
        used = {name[1] for path in (PACKAGE / layer).glob("*.py") for name in imports(path) if name[0] == PACKAGE.name}
        assert used and used <= {layer, "checks", "files", "progress"} | below


def test_no_module_imports_itself_by_any_route():
    paths = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    modules = {parts[:-1] if parts[-1] == "__init__" else parts: path for parts, path in paths.items()}

    def owner(name):
        return tuple(name) if tuple(name) in modules else tuple(name[:-1])

    graph = {module: {owner(name) for name in imports(path)} & modules.keys() for module, path in modules.items()}
    assert graph[PACKAGE.name, "results"] >= {(PACKAGE.name, "plots")}, "imports inside functions count"
    TopologicalSorter(graph).prepare()  # raises CycleError


def test_only_plots_import_matplotlib():
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if any(n[0] == "matplotlib" for n in imports(path))}
    assert users == {"plots"}
