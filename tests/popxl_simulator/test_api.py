"""The simulator may offer less than popxl, but nothing that popxl lacks, and no other signature."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mlrun.engines.popxl import sim
from popxl_simulator.harness import modules, ops, popxl

LINES = [line for line in Path(__file__).with_name("popxl_api.txt").read_text().splitlines() if line[0] != "#"]
REAL = dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in LINES if line[0] != "[")
SUBMODULES = {f"popxl.{line.split()[0][1:-1]}": set(line.split()[1:]) for line in LINES if line[0] == "["}
PYTHON_PLUMBING = {"__init__", "__new__", "__repr__", "__setattr__", "__annotate__", "__annotate_func__"}


def public(module):
    return {name: value for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)}


def signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return str(bare).replace("popxl.dtypes", "dtypes")


def members(name, cls, stop=(object,)):
    for base in (base for base in cls.__mro__ if base.__module__.startswith("mlrun") and base not in stop):
        yield from ((f"{name}.{member}", "") for member in inspect.get_annotations(base) if member[0] != "_")
        for member, value in vars(base).items():
            is_operator = member.endswith("__") and inspect.isfunction(value) and member not in PYTHON_PLUMBING
            if member[0] == "_" and not is_operator:
                continue
            if isinstance(value, property):
                yield f"{name}.{member}", " =" if value.fset else ""
            else:
                function = getattr(value, "__func__", value)
                yield f"{name}.{member}", signature(function, skip=1) if inspect.isfunction(function) else ""


def offered():
    for module in modules.keys() - SUBMODULES.keys():
        for name, value in public(modules[module]).items():
            path = f"{module}.{name}".removeprefix("popxl.")
            constructible = inspect.isclass(value) and REAL.get(path)
            yield path, signature(value) if inspect.isfunction(value) or constructible else ""
            if inspect.isclass(value):
                yield from members(path, value)
    for name in ("Variable", "Constant"):
        yield from members(name, getattr(popxl.tensor, name), stop=[popxl.Tensor])


def test_every_offered_name_and_signature_is_real():
    found = dict(offered())
    assert len(found) > 300
    assert {name: (ours, REAL.get(name)) for name, ours in found.items() if REAL.get(name) != ours} == {}


@pytest.mark.parametrize("name", SUBMODULES)
def test_submodules_hold_only_what_the_real_ones_define(name):
    package = public(modules[name.rpartition(".")[0]])
    for member, value in public(modules[name]).items():
        assert member in SUBMODULES[name]
        assert member in ("Variable", "Constant") or package[member] is value


def test_public_attributes_are_real_and_read_only(ir):
    x = popxl.variable(1.0)
    graph = ir.create_graph(ops.exp, x)
    made = [ir, x, graph, ops.call_with_info(graph, x), popxl.transforms.autodiff(graph), ir.replica_grouping()]
    made += [popxl.h2d_stream((), x.dtype), popxl.remote_buffer((), x.dtype), popxl.Session(ir, "ipu_hw"), x.dtype]
    made += made[4].expected_inputs
    real = {".".join(path.split(".")[-2:]) for path, details in REAL.items() if not details}
    attributes = [(each, name) for each in made for name in vars(each) if name[0] != "_"]
    assert len(attributes) > 30
    for each, name in attributes:
        assert any(f"{cls.__name__}.{name}" in real for cls in type(each).__mro__), (each, name)
        with pytest.raises(AttributeError, match="read-only"):
            setattr(each, name, None)
    x.uses = 1
    x.uses += 1
    assert x.uses == 2


@pytest.mark.parametrize("name", ["Tensor", "Graph", "ReplicaGrouping", "dtype", "HostToDeviceStream"])
def test_some_classes_cannot_be_constructed(name):
    with pytest.raises((RuntimeError, TypeError), match="cannot be constructed"):
        getattr(popxl, name)()


def test_install_serves_popxl_using_only_numpy():
    program = """
import sys
before = set(sys.modules)
from mlrun.engines.popxl import sim
assert "popxl" not in sys.modules
assert sim.install() is sim.install()
import popxl
assert not hasattr(popxl, "ops") and not hasattr(popxl, "Variable")
import popxl.ops.collectives
from popxl.transforms.autodiff import GradGraphInfo
assert callable(popxl.ops.call) and callable(popxl.transforms.autodiff) and callable(popxl.remote_buffer)
loaded = {name for name in set(sys.modules) - before if not name.startswith("mlrun.popxl_simulator")}
print(*sorted(name for name in loaded if name.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "popxl"}))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["mlrun", "mlrun.engines", "mlrun.engines.popxl", "mlrun.engines.popxl.sim"], (
        result.stderr
    )


def test_install_does_not_replace_an_imported_popxl(monkeypatch):
    monkeypatch.setitem(sys.modules, "popxl", re)
    with pytest.raises(RuntimeError, match="already imported"):
        sim.install()
