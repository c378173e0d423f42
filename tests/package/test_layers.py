"""The package's own structure: who imports whom, and that the layer speaks only PopXL's public API."""

import ast
import importlib
import sys
from pathlib import Path

import pytest

import pag_ipu
from pag_ipu.emulator import popxl

ROOT = Path(pag_ipu.__file__).parent
LAYERS = ["backend", "core", "ops", "random", "control", "parallel", "runtime", "train", "poptorch"]
COMMON = {"numpy", "optree", "opt_einsum", "safetensors", "typing_extensions"}
MAY_IMPORT = {
    **{layer: {*LAYERS[: place + 1], *COMMON} for place, layer in enumerate(LAYERS)},
    "backend": {"emulator", "emulator.xla"},
    "emulator.popxl": {"emulator.popxl", "numpy", "typing_extensions"},
    "emulator.xla": {"emulator.xla", "emulator.popxl", "numpy", "jax", "jaxlib", "llvmlite"},
}
MAY_IMPORT["compat"] = {*MAY_IMPORT["control"], "compat", "emulator", "emulator.popxl"}
MAY_IMPORT["runtime"].add("onnx")
MAY_IMPORT["poptorch"].add("torch")
# A session is where a finished graph is handed over to be compiled, and `dtype.as_torch` is in PopXL's API.
HANDOVER = {("session.py", "emulator.xla"), ("_weights.py", "emulator.xla"), ("dtypes.py", "torch")}


def part_of(module):
    names = module.split(".")
    if names[0] != "pag_ipu":
        return names[0]
    return ".".join(names[1:3]) if names[1:3] in (["emulator", "xla"], ["emulator", "popxl"]) else names[1]


def files_of(part):
    place = ROOT.joinpath(*part.split("."))
    return sorted(place.rglob("*.py")) or [place.with_suffix(".py")]


def imports(path):
    package = ["pag_ipu", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) + 1 - node.level] if node.level else []), *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_follow_the_layers(part):
    found = {(path.name, part_of(module)) for path in files_of(part) for module in imports(path)}
    assert {pair for pair in found - HANDOVER if pair[1] not in MAY_IMPORT[part] | sys.stdlib_module_names} == set()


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
                    if name.startswith("_") and name != "__file__" or not hasattr(found, name):
                        yield ast.unparse(node)
                        break
                    found = getattr(found, name)
            elif node.attr.startswith("_pb_") or node.attr in private and [root, *names[:-1]] != ["self"]:
                yield ast.unparse(node)


def test_the_layer_touches_only_popxls_public_api():
    importlib.import_module("pag_ipu.emulator.popxl.ops")
    paths = [path for part in LAYERS[1:] + ["cli"] for path in files_of(part)]
    private = private_names(files_of("emulator.popxl")) - private_names(paths)
    assert len(list(outside_the_public_api("popxl.ops.sigmoid; x._home; ir._pb_ir; popxl._settings", private))) == 4
    assert [name for path in paths for name in outside_the_public_api(path.read_text(), private)] == []
