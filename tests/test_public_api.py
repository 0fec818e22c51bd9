"""The built-in algorithms use only what a user's may, and no module uses another's private names."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from tests.support import REPOSITORY

PACKAGE = REPOSITORY / "easyfl_ext"
DOCUMENTED = {
    module
    for page in REPOSITORY.glob("docs/reference/api/*.md")
    for module in re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)
}
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def names_taken(tree):
    """(module, name) for each name from the package, be it imported or read from an imported module."""
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "*") for alias in node.names if alias.name.startswith("easyfl_ext"))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("easyfl_ext"):
            for alias in node.names:
                if (PACKAGE.parent / node.module.replace(".", "/") / f"{alias.name}.py").exists():
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield node.module, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            yield modules[node.value.id], node.attr


def is_public(module, name):
    return module in DOCUMENTED and name in getattr(importlib.import_module(module), "__all__", ())


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            yield node.attr


def is_on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


@pytest.mark.parametrize("module", sorted(DOCUMENTED))
def test_a_documented_module_has_the_names_that_it_lists(module):
    imported = importlib.import_module(module)
    assert [name for name in imported.__all__ if not hasattr(imported, name)] == []


@pytest.mark.parametrize("module", sorted(DOCUMENTED))
def test_a_public_function_documents_each_argument(module):
    imported = importlib.import_module(module)
    functions = [own for name in imported.__all__ if inspect.isfunction(own := getattr(imported, name))]
    lacking = [
        f"{function.__name__}({name})"
        for function in functions
        for name in inspect.signature(function).parameters
        if not re.search(rf"^ +\**{name}: ", function.__doc__ or "", re.MULTILINE)
    ]
    assert lacking == []


def test_an_algorithm_takes_only_documented_names_from_outside_its_folder():
    files = [path for path in TREES if path.parts[0] == "algorithms" and path != Path("algorithms/__init__.py")]
    hidden = [
        f"{path}: {module}.{name}"
        for path in files
        for module, name in names_taken(TREES[path])
        if not (is_public(module, name) or f"{module}.".startswith(f"easyfl_ext.algorithms.{path.parts[1]}."))
    ]
    assert files
    assert hidden == [], "Import each from a module in docs/reference/api that lists it in __all__."


def test_no_module_reaches_for_the_private_names_of_another():
    """Private names that the package nowhere defines are torch's, or another library's."""
    defined = {path: set(filter(is_private, private_names_defined(tree))) for path, tree in TREES.items()}
    # These are also attributes of torch's modules and tensors.
    ours = set().union(*defined.values()) - {"_parameters", "_buffers", "_modules", "_version"}
    foreign = {path: ours - names for path, names in defined.items()}
    reached = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in foreign[path] and not is_on_self(node)
    ]
    imported = [f"{path}: {name}" for path, tree in TREES.items() for _, name in names_taken(tree) if is_private(name)]
    assert reached + imported == []
