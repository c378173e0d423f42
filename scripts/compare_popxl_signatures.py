"""Compare the emulator's signatures with those in a checkout of graphcore/popart at sdk-release-3.4.

Covers every name that a PopXL package exports, at both its package and its defining module, and every public member of
the exported classes: parameter names, order, kinds and defaults, and whether a property can be set. The checkout is
parsed, never imported. Exits with 1 if anything differs.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, Iterator

from pag_ipu.emulator import popxl

PACKAGES = ("", "ops", "ops.collectives", "ops.var_updates", "transforms", "testing")
# Users meet these, though no package exports them.
UNEXPORTED = {
    "tensor": "Variable Constant",
    "streams": "Stream",
    "context": "Context get_current_context debug_context_frame_offset op_debug_context",
    "ops.conditional": "ConditionalSiteInfo",
    "utils": "to_numpy table_to_string",
    "fp8_utils": "host_pow2scale_cast_to_fp8 host_pow2scale_cast_from_fp8 host_fp8_mse_scale",
}
# Hooks that no user of PopXL calls.
UNCALLED = ("__del__", "__init_subclass__")


class Checkout:
    def __init__(self, root: Path) -> None:
        self.python = root / "python" / "popxl"

    def parse(self, module: str) -> ast.Module:
        path = self.python.joinpath("python_files", *module.split("."))
        if not module:
            path = self.python / "__init__.py.in"
        else:
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        return ast.parse(path.read_text(encoding="utf-8"))

    def exports(self, package: str) -> Iterator[tuple[str, str]]:
        """The defining module and name of everything that a package defines, or imports from its own modules."""
        tree = self.parse(package)
        yield from ((package, node.name) for node in tree.body if isinstance(node, ast.FunctionDef))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
                yield from ((f"{package}.{node.module}".lstrip("."), alias.name) for alias in node.names)

    def definition(self, module: str, name: str) -> ast.AST | None:
        return next((node for node in self.parse(module).body[::-1] if getattr(node, "name", None) == name), None)


def ours(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"{popxl.__name__}.{module}".rstrip(".")), name, None)
    except ImportError:
        return None


def default_text(node: ast.expr | None) -> str:
    if node is None:
        return repr(inspect.Parameter.empty)
    source = ast.unparse(node)
    if "inf" in source:
        return "-inf" if "-" in source else "inf"
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return repr(ast.literal_eval(node))
    value: Any = popxl
    for part in source.removeprefix("popxl.").split("."):
        value = getattr(value, part)
    return repr(value)


def their_parameters(arguments: ast.arguments) -> list[tuple[str, str, str]]:
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    rows = [(arg, "POSITIONAL_OR_KEYWORD", default) for arg, default in zip(arguments.args, defaults)]
    rows += [(arguments.vararg, "VAR_POSITIONAL", None)]
    rows += [(arg, "KEYWORD_ONLY", default) for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults)]
    rows += [(arguments.kwarg, "VAR_KEYWORD", None)]
    return [(arg.arg, kind, default_text(default)) for arg, kind, default in rows if arg]


def compare_function(path: str, node: ast.FunctionDef, found: Any) -> tuple[str, str | None]:
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    if any(decorator.endswith("property") for decorator in decorators):
        return path, None if isinstance(found, property) else "is not a property"
    for role, attribute in (("setter", "fset"), ("deleter", "fdel")):
        if f"{node.name}.{role}" in decorators:
            return f"{path} ({role})", None if getattr(found, attribute, None) else "is missing"
    if isinstance(found, property):
        return path, "is a property"
    signature = inspect.signature(getattr(found, "__func__", found))
    mine = [(p.name, p.kind.name, repr(p.default)) for p in signature.parameters.values()]
    theirs = their_parameters(node.args)
    if node.name.startswith("__") and node.name not in ("__init__", "__call__"):
        # Python passes an operator's arguments by position.
        mine, theirs = ([(kind != "VAR_POSITIONAL", default) for _, kind, default in rows] for rows in (mine, theirs))
    return path, None if mine == theirs else f"takes {signature}, not ({ast.unparse(node.args)})"


def compare(path: str, node: ast.AST | None, found: Any) -> Iterator[tuple[str, str | None]]:
    """Each thing compared, and how it differs."""
    if found is None:
        yield path, "is missing"
    elif isinstance(node, ast.FunctionDef):
        yield compare_function(path, node, found)
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            name = getattr(member, "name", "_")
            if not name.startswith("_") or (name.endswith("__") and name not in UNCALLED):
                yield from compare(f"{path}.{name}", member, inspect.getattr_static(found, name, None))
    else:
        yield path, None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of a popart checkout")
    checkout = Checkout(parser.parse_args().checkout)
    if not (checkout.python / "python_files").is_dir():
        parser.error(f"expected PopXL's sources in {checkout.python / 'python_files'}")
    names = [(package, module, name) for package in PACKAGES for module, name in checkout.exports(package)]
    names += [(module, module, name) for module, listed in UNEXPORTED.items() for name in listed.split()]
    results: dict[str, str | None] = {}
    for package, module, name in names:
        path = f"popxl.{module}.{name}"
        results.update(compare(path, checkout.definition(module, name), ours(module, name)))
        if ours(package, name) is None:
            results[path] = f"is missing from popxl.{package}"
    differences = {path: difference for path, difference in results.items() if difference}
    for path, difference in differences.items():
        print(path, difference)
    print(f"{len(results)} signatures compared, {len(differences)} differences")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
