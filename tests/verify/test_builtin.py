"""The built-in check must catch every planted fault and raise no false alarm. Run with -s to see the counts."""

import dataclasses

import numpy as np
import pytest

from mlrun import nn
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.verify import gradcheck
from mlrun.verify.builtin import _program, check_builtin
from mlrun.verify.cases import LAYER_CASES, PRIMITIVE_CASES


def one_element(grad):
    changed = np.array(grad, order="C")
    changed.flat[np.abs(changed).argmax()] *= 1.01
    return changed


FAULTS = {
    "1% too large": lambda grad: grad * 1.01,
    "wrong sign": lambda grad: -grad,
    "transposed": lambda grad: grad.swapaxes(-1, -2).reshape(grad.shape) if grad.ndim > 1 else grad,
    "one element": one_element,
}


def plant(patch, name, argument, fault):
    """Returns a list that gets an item whenever the fault really changes a gradient."""
    primitive, changed = PRIMITIVES[name], []

    def backward(*arguments, **attrs):
        grads = list(primitive.backward(*arguments, **attrs))
        if argument < len(grads) and grads[argument] is not None:
            right, grads[argument] = grads[argument], fault(np.asarray(grads[argument]))
            changed.extend([] if np.array_equal(right, grads[argument]) else [True])
        return grads

    patch.setitem(PRIMITIVES, name, dataclasses.replace(primitive, backward=backward))
    return changed


def test_every_primitive_and_layer_has_a_case_that_calls_it():
    assert PRIMITIVE_CASES.keys() == PRIMITIVES.keys()
    for name in PRIMITIVES:
        assert any(node.op == name for node in _program([(name, 0)], 0, "float64")[0].train[1].nodes)
    layers = {
        name for name in nn.__all__ if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Module)
    }
    assert LAYER_CASES.keys() == layers - {"Module", "ModuleList"}


def test_every_planted_fault_is_caught_and_named():
    planted, missed = 0, []
    for name in [name for name, primitive in PRIMITIVES.items() if primitive.backward]:
        before = planted
        for argument in range(3):
            for kind, fault in FAULTS.items():
                with pytest.MonkeyPatch.context() as patch:
                    changed = plant(patch, name, argument, fault)
                    (check,) = check_builtin(NumpyEngine(), seed=0, names=[name]).checks
                planted += bool(changed)
                if changed and (check.status, check.facts.get("op")) != ("failed", name):
                    missed.append((name, argument, kind, check))
        assert planted - before >= 3
    print(f"\n{planted - len(missed)} of {planted} planted faults were caught and named")
    assert missed == []


def assert_no_false_alarm(seeds):
    checks = [check for seed in seeds for check in gradcheck(overrides=[f"seed={seed}"]).checks]
    alarms = [check for check in checks if check.status != "passed"]
    print(f"\n{len(alarms)} false alarms in {len(checks)} checks over {len(seeds)} seeds")
    assert alarms == []


def test_correct_code_passes():
    assert_no_false_alarm(range(3))


@pytest.mark.long
def test_correct_code_passes_on_200_seeds():
    assert_no_false_alarm(range(200))


def test_correct_code_passes_element_by_element():
    assert check_builtin(NumpyEngine(), seed=0, full=True, names=["relu", "max", "max_pool2d", "matmul", "LayerNorm"])


@pytest.mark.long
def test_torch_passes_and_a_wrong_kernel_there_is_named(monkeypatch):
    from mlrun.engines.torch import lowering

    assert {check.status for check in gradcheck(overrides=["engine=torch"]).checks} == {"passed"}
    monkeypatch.setitem(lowering.KERNELS, "sin", lambda x: x.sin().detach() + 1.01 * (x.sin() - x.sin().detach()))
    report = gradcheck(overrides=["engine=torch"])
    assert [check.name for check in report.checks if check.status == "failed"] == ["sin"]


def test_the_simulated_ipu_is_compared_with_numpy_and_the_report_says_so():
    report = gradcheck(overrides=["engine=popxl", "engine.device=sim"])
    assert {check.status for check in report.checks} == {"passed"}
    assert "simulated" in report.notes[0]
    assert "compared with NumPy" in report.notes[0]
