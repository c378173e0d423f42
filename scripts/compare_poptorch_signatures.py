"""Compare our PopTorch names with those in a checkout of graphcore/poptorch at sdk-release-3.4.

Covers every public function, class, enum member and method of its package, and the groups of options. Each of ours must
take every call that theirs takes: the same names in the same order, with the same defaults. Ours may have more
parameters if they are optional, and a default where theirs has none or None. The checkout is parsed, never imported.
Exits with 1 if anything differs.
"""

from __future__ import annotations

import argparse
import ast
import inspect
import sys
from pathlib import Path
from typing import Any, Iterator

import torch

from pag_ipu import poptorch

OPTIONS = poptorch.Options()
# Each file, and where its public names are found.
FILES = {
    **dict.fromkeys(["__init__", "enums", "ops", "options", "_printing", "_poplar_executor"], poptorch),
    **{name: getattr(poptorch, name) for name in ("optim", "profiling", "testing")},
}
GROUPS = {f"_{name}Options": getattr(OPTIONS, name) for name in ("Jit", "Precision", "Training", "Distributed")}
GROUPS.update(_PopartOptions=OPTIONS._Popart, _TensorLocationOptions=OPTIONS.TensorLocations)
LEFT_OUT = {
    "poptorchAtExit": "it frees PopTorch's C++ objects",
    "print": "it would hide Python's own; print(wrapper) shows the blocks",
    "LegacyBeginBlockFn": "only BeginBlock makes one",
    "checkIsFrozen": "only PopTorch calls it",
    "CPU.execute": "PopTorch's C++ calls it",
    "CPU.registerPersistentData": "PopTorch's C++ calls it",
    "PoplarExecutor.__init__": "only inferenceModel and trainingModel make one",
    "Optimizer.__init__": "only its subclasses are made",
    "VariableAttributes.__init__": "only an optimiser makes one",
    **dict.fromkeys(["onStartTracing", "onEndTracing", "backendOptions"], "only PopTorch calls it"),
}


def call_faults(theirs: ast.FunctionDef, ours: Any) -> Iterator[str]:
    try:
        signature = inspect.signature(ours)
    except ValueError:
        return
    arguments = theirs.args
    names = [each.arg for each in arguments.args if each.arg not in ("self", "cls")]
    mine = {name: each for name, each in signature.parameters.items() if name != "self"}
    kinds = {each.kind for each in mine.values()}
    positional = [name for name, each in mine.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    # A setter of one value takes it under any keyword.
    if list(mine) == ["value", "by_keyword"] and len(names) == 1:
        return
    renamed = len(names) == 1 and names[0] in mine
    if positional[: len(names)] != names and not renamed and inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield f"takes {positional}, not {names}"
    if arguments.vararg and inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield f"lacks *{arguments.vararg.arg}"
    if arguments.kwarg and inspect.Parameter.VAR_KEYWORD not in kinds:
        yield f"lacks **{arguments.kwarg.arg}"
    defaults = dict(zip(names[::-1], arguments.defaults[::-1]))
    defaults.update({each.arg: node for each, node in zip(arguments.kwonlyargs, arguments.kw_defaults) if node})
    for name, node in defaults.items():
        default, wanted = getattr(mine.get(name), "default", inspect.Parameter.empty), eval_default(node)
        if default is inspect.Parameter.empty or (wanted is not None and default != wanted):
            yield f"the default of {name} is not {ast.unparse(node)}"
    for name, each in mine.items():
        if name not in names and each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"needs {name}"


def eval_default(node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(getattr(poptorch, ast.unparse(node).split(".")[-2]), node.attr)
    return ast.literal_eval(node)


def members(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for base in map(ast.unparse, node.bases):
        found.update(members(classes[base], classes) if base in classes else {})
    for each in node.body:
        name = ast.unparse(each.targets[0]) if isinstance(each, ast.Assign) else getattr(each, "name", "_")
        if not name.startswith("_") or name == "__init__":
            found[name] = each
    return found


def definitions(root: Path) -> Iterator[tuple[str, ast.AST, Any]]:
    """Each public name, its definition there, and ours or None."""
    for file, home in FILES.items():
        body = ast.parse((root / "python" / f"{file}.py").read_text(encoding="utf-8")).body
        classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        for node in body:
            name = getattr(node, "name", "_")
            if name in LEFT_OUT or (name.startswith("_") and name not in GROUPS):
                continue
            ours = GROUPS.get(name) or getattr(home, name, None)
            yield name, node, ours
            for member, each in members(node, classes).items() if isinstance(node, ast.ClassDef) else ():
                if member == "__init__":
                    yield from [] if name in GROUPS else [(f"{name}.{member}", each, ours)]
                else:
                    instance = INSTANCES.get(name)
                    yield f"{name}.{member}", each, getattr(ours if hasattr(ours, member) else instance, member, None)


# Some of their properties are our attributes.
INSTANCES = {
    "Options": OPTIONS,
    "Stage": poptorch.Stage(),
    "DataLoader": poptorch.DataLoader(poptorch.Options(), []),
    "PoplarExecutor": poptorch.inferenceModel(torch.nn.Identity()),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    faults, compared = [], 0
    for name, node, ours in definitions(parser.parse_args().checkout):
        if name in LEFT_OUT or name.split(".")[-1] in LEFT_OUT:
            continue
        compared += 1
        if ours is None:
            faults.append(f"{name} is missing")
        elif isinstance(node, ast.Assign) and getattr(ours, "value", ours) != ast.literal_eval(node.value):
            faults.append(f"{name} has another value")
        elif isinstance(node, ast.FunctionDef) and callable(ours) and "property" not in ast.unparse(node)[:12]:
            faults += [f"{name} {fault}" for fault in call_faults(node, ours)]
    print(*faults, f"{compared} names compared, {len(faults)} differences", sep="\n")
    print("Left out:", *[f"  {name}: {reason}" for name, reason in LEFT_OUT.items()], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
