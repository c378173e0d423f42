"""What `lint-imports` cannot see: the names that a part takes from another, and packages that no contract lists."""

import ast
import sys
from itertools import takewhile
from pathlib import Path

import tomllib

import pag_ipu
from pag_ipu.emulator import popxl

ROOT = Path(pag_ipu.__file__).parent


def files_of(*parts):
    return [path for path in sorted(ROOT.rglob("*.py")) if not parts or path.relative_to(ROOT).parts[0] in parts]


def module_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def imports(path):
    package = ["pag_ipu", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) + 1 - node.level] if node.level else []), *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def test_every_third_party_package_is_under_a_contract():
    contracts = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["tool"]["importlinter"]
    listed = {name for contract in contracts["contracts"] for name in contract.get("forbidden_modules", [])}
    found = {name.partition(".")[0] for path in files_of() for name in imports(path)}
    assert found - listed - sys.stdlib_module_names == {"pag_ipu", "numpy", "typing_extensions"}


def test_no_cycle_passes_through_a_package_itself():
    """The contract compares siblings, so it misses a module that imports the `__init__` which imports it."""
    paths = {module_of(path): path for path in files_of()}
    uses = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & set(paths)
        for module, path in paths.items()
    }
    for package in (module for module, path in paths.items() if path.stem == "__init__"):
        reached, pending = set(), uses[package]
        while pending:
            reached |= pending
            pending = set().union(*(uses[module] for module in pending)) - reached
        assert package not in reached, [module for module in reached if package in uses[module]]


def private_names(paths):
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
            elif isinstance(node, ast.ClassDef):
                names.update(member.name for member in node.body if isinstance(member, ast.FunctionDef))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def outside_the_public_api(source, private):
    """Paths from `popxl` must exist and be public, and no other object may be asked for one of its private names."""
    roots = ("popxl", "raw") if "raw = popxl.ops" in source else ("popxl",)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            root, *names = ast.unparse(node).split(".")
            if root in roots and all(map(str.isidentifier, names)):
                found = popxl if root == "popxl" else popxl.ops
                for name in names:
                    if name.startswith("_") and name not in ("__file__", "__path__") or not hasattr(found, name):
                        yield ast.unparse(node)
                        break
                    found = getattr(found, name)
            elif root == "torch":
                continue
            elif node.attr.startswith("_pb_") or node.attr in private and [root, *names[:-1]] != ["self"]:
                yield ast.unparse(node)


def test_the_layer_touches_only_popxls_public_api():
    # The backend names the SDK's private options, `compat` is for the emulator alone, and `pag-ipu run` starts it.
    paths = sorted(set(files_of()) - set(files_of("backend.py", "op_listing.py", "emulator", "compat", "shims")))
    private = private_names((ROOT / "emulator" / "popxl").rglob("*.py")) - private_names(paths)
    assert len(list(outside_the_public_api("popxl.ops.sigmoid; x._home; ir._pb_ir; popxl._settings", private))) == 4
    assert [name for path in paths for name in outside_the_public_api(path.read_text(), private)] == []


def unexported(source, private):
    """Paths into our packages that `__all__` does not list, and their objects' private attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in private and ast.unparse(node.value) != "self":
                yield paths[0]
        else:
            continue
        for path in paths:
            root, *names = path.split(".")
            found = {"pag": pag_ipu, "pag_ipu": pag_ipu, "ops": pag_ipu.ops, "optim": pag_ipu.optim}.get(root)
            for name in takewhile(str.isidentifier, names) if names[:1] != ["kge"] else []:
                if hasattr(found, "__all__") and name not in found.__all__:
                    yield path
                    break
                found = getattr(found, name, None)


def test_knowledge_graphs_use_only_exported_names():
    paths = files_of("kge")
    private = private_names(set(files_of()) - set(paths)) - private_names(paths)
    assert len(list(unexported("from pag_ipu import core, grad; ops.operands; ops.sin; x._value", private))) == 3
    assert [name for path in paths for name in unexported(path.read_text(), private)] == []
