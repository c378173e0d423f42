"""Every name, parameter and flag of a release is still there, and takes the calls that it took."""

import functools
import inspect
import re
import runpy
import sys
from inspect import Parameter
from pathlib import Path

import pytest

from pag_ipu.cli.main import main
from tests.releases.names import roots, spelled

HERE = Path(__file__).parent


def signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def broken_calls(old, new):
    """How calls that fit the signature `old` would fail, or mean something else, with `new`."""
    named = [p for p in old.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
    keywords = {p.name: p.name for p in named if p.kind is not p.POSITIONAL_ONLY}
    calls = [
        (positional, {name: name for name in keywords if name not in positional}),
        ([name for name in positional if name not in keywords], keywords),
        (
            [p.name for p in named if p.default is p.empty and p.name in positional],
            {p.name: p.name for p in named if p.default is p.empty and p.name not in positional},
        ),
    ]
    for p in new.parameters.values():
        if p.kind is p.KEYWORD_ONLY and p.name in positional:
            yield f"{p.name} no longer goes by position"
    for args, kwargs in calls:
        try:
            bound = new.bind(*args, **kwargs).arguments
        except TypeError as error:
            yield str(error)
        else:
            yield from (f"{x} now goes to {name}" for name, x in bound.items() if isinstance(x, str) and x != name)
    kinds = {p.kind for p in new.parameters.values()}
    for p in old.parameters.values():
        # `*args` and `**kwargs` only pass a call on, and may be spelled out.
        if p not in named and p.name not in ("args", "kwargs") and p.kind not in kinds:
            yield f"{p} is gone"
        default = new.parameters.get(p.name, p).default
        if p.default not in (Parameter.empty, ...) and spelled(default) != repr(p.default):
            yield f"the default of {p.name} was {p.default!r}, and is {default!r}"


def faults(line, owners):
    path, parameters, assigned = re.fullmatch(r"([\w.]+)(?:\((.*)\))?( = \.\.\.)?", line).groups()
    root, *names = path.split(".")
    try:
        member = functools.reduce(getattr, names, owners[root])
    except AttributeError:
        return [f"{path} is gone"]
    if assigned and isinstance(member, property) and member.fset is None:
        return [f"{path} can no longer be assigned"]
    if parameters is None:
        return []
    return [f"{path}: {fault}" for fault in broken_calls(signature(parameters), inspect.signature(member))]


@pytest.mark.parametrize("listing", sorted(HERE.glob("*/names.txt")), ids=lambda path: path.parent.name)
def test_released_names_take_the_same_calls(listing):
    owners = roots()
    assert [fault for line in listing.read_text().splitlines() for fault in faults(line, owners)] == []


def test_only_a_change_that_breaks_a_call_is_a_fault():
    def breaks(new):
        return any(broken_calls(signature("a, b=1, *more, c=2"), signature(new)))

    assert not breaks("a, b=1, *others, d=3, c=2") and not breaks("a, b=1, *args, **kwargs")
    for new in ["b, a=1, *m, c=2", "a, b=0, *m, c=2", "a, b, *m, c=2", "a, *m, b=1, c=2", "a, /, b=1, *m, c=2"]:
        assert breaks(new), new
    for new in ["a, b=1, *m", "a, b=1, *m, c=2, d", "a, b=1, *, c=2", "a, d=0, b=1, *m, c=2"]:
        assert breaks(new), new
    for line in ["pag.absent", "pag.Tensor.shape = ...", "ops.sin(angle)"]:
        assert faults(line, roots()), line


def commands():
    for listing in sorted(HERE.glob("*/flags.txt")):
        for command, flags in (line.split(":") for line in listing.read_text().splitlines()):
            # That script imports transformers.
            marks = [pytest.mark.slow] if "finetune" in command else []
            yield pytest.param(command.split(), flags.split(), id=f"{listing.parent.name}-{command}", marks=marks)


@pytest.mark.parametrize("command, flags", list(commands()))
def test_released_flags_are_offered(command, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        if command[0] == "pag-ipu":
            main()
        else:
            runpy.run_path(str(HERE.parents[1] / command[0]), run_name="__main__")
    assert set(flags) - set(re.findall(r"(?<![\w-])-[\w-]+", capsys.readouterr().out)) == set()
