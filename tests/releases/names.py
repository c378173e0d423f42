"""A release's public names, one to a line. Run this file at a release to write its `names.txt`."""

import ast
import inspect
from inspect import Parameter

import numpy as np

import pag_ipu as pag
from pag_ipu import poptorch

# The special methods that programs reach through Python's syntax. Every object has the others.
_SPECIAL = {"__call__", "__enter__", "__exit__"} | {
    name for name, x in vars(np.ndarray).items() if name.endswith("__") and callable(x) and name not in vars(object)
}


def roots():
    """What a line may start with. Classes that are reached only through a result may move, so they go by that."""
    compiled = pag.compile(lambda x: x + 1)
    return {
        "pag": pag,
        "ops": pag.ops,
        "optim": pag.optim,
        "parallel": pag.parallel,
        "poptorch": poptorch,
        "poptorch_optim": poptorch.optim,
        "compiled": compiled,
        "report": compiled.report(np.ones(1)),
    }


def spelled(default):
    """A default as source code; `...` where it has no literal."""
    try:
        return repr(ast.literal_eval(repr(default)))
    except (SyntaxError, ValueError):
        return "..."


def _ours(thing):
    return getattr(thing, "__module__", "").startswith("pag_ipu")


def _members(owner):
    if inspect.ismodule(owner):
        return getattr(owner, "__all__", None) or [n for n, x in vars(owner).items() if n[0] != "_" and _ours(x)]
    bases = [base for base in (owner if inspect.isclass(owner) else type(owner)).__mro__ if _ours(base)]
    own = getattr(owner, "__members__", {}) if inspect.isclass(owner) else vars(owner)
    names = {*own, *(name for base in bases for name in vars(base))}
    return [name for name in names if name[0] != "_" or name in _SPECIAL]


class _Source(str):
    __repr__ = str.__str__


def _parameters(function):
    def bare(p):
        default = p.default if p.default is Parameter.empty else _Source(spelled(p.default))
        return p.replace(annotation=Parameter.empty, default=default)

    return str(inspect.Signature([bare(p) for p in inspect.signature(function).parameters.values()]))


def lines(path, owner):
    for name in sorted(_members(owner)):
        member = getattr(owner, name)
        # Python calls operators by position, and an enum's signature is the standard library's.
        has_signature = callable(member) and _ours(member) and name[0] != "_" and not hasattr(member, "__members__")
        is_error = inspect.isclass(member) and issubclass(member, Exception)
        assignable = isinstance(member, property) and member.fset is not None
        yield f"{path}.{name}" + (_parameters(member) if has_signature and not is_error else " = ..." * assignable)
        if inspect.isclass(member) and _ours(member):
            yield from lines(f"{path}.{name}", member)


if __name__ == "__main__":
    print(*(line for path, owner in roots().items() for line in lines(path, owner)), sep="\n")
