import asyncio
import gc
import subprocess
import sys
import weakref
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlrun.stochastic import (
    CallID,
    ConfigOp,
    FxnOp,
    MSELossOp,
    Op,
    OpResult,
    StopGradOp,
    assign_constant_grads,
    assign_default_grads,
    compute_graph,
    eval_mode,
    get_call_id,
    is_training,
)

asynchronous = pytest.mark.asyncio


class Sum(Op):
    async def forward(self, *terms):
        return sum(terms)

    @classmethod
    def backward(cls, ctx, input_args, input_kwargs, grad_output, call_id):
        return [grad_output] * len(input_args), {}


def constant(value):
    return lambda ctx, args, kwargs, grad, call_id: assign_constant_grads(args, kwargs, value)


def sending(*arg_grads, **kwarg_grads):
    return lambda *_: (list(arg_grads), kwarg_grads)


def named(op, name):
    op.set_name(name)
    return op


@asynchronous
async def test_arguments_are_filed_by_name_and_the_context_holds_the_call():
    op = FxnOp[int](lambda a, b=2, *rest, c=3, unused=4: a + b + sum(rest) + c)
    async with compute_graph() as run:
        one = await ConfigOp(1)()
        result = await op(one, 5, 6, c=7)
    assert result.value == 19 and isinstance(result, OpResult) and result.call_id == CallID(run, 1)
    assert result.inputs == op.ctx.get(result.call_id, "input") == ([6], {"a": one, "b": 5, "c": 7})
    assert op.ctx.get(result.call_id, "output") is result and op.get_call_ids({run}) == {result.call_id}
    result.compute_grads()
    assert op.ctx.get(result.call_id, "grad_output") == 0.0
    assert op.ctx.get(result.call_id, "grad_input") == ([0.0], {"a": 0.0, "b": 0.0, "c": 0.0})
    assert op.ctx.get(result.call_id, "absent", None) is None
    for call_id, key in ((result.call_id, "absent"), (one.call_id, "output")):
        with pytest.raises(KeyError):
            op.ctx.get(call_id, key)


@given(st.lists(st.lists(st.integers(0, 100), min_size=1, max_size=3), min_size=1, max_size=25))
def test_a_gradient_counts_the_paths_to_the_root(wiring):
    @compute_graph()
    async def build():
        nodes = [await Sum()(1)]
        for picks in wiring:
            nodes.append(await Sum()(*(nodes[pick % len(nodes)] for pick in picks)))
        return nodes

    nodes = asyncio.run(build())
    for _ in range(2):  # a second pass starts afresh
        nodes[-1].compute_grads(1)
        assert nodes[0].grad == nodes[-1].value


@asynchronous
async def test_long_chains_and_stacked_diamonds():
    add = Sum()
    async with compute_graph():
        first = last = await add(1)
        for _ in range(20_000):
            last = await add(last)
        for _ in range(50):
            last = await add(await add(last), await add(last))
    last.compute_grads(1)
    assert first.grad == 2**50


@asynchronous
async def test_none_cuts_an_edge_and_zero_does_not():
    async with compute_graph():
        cut, kept = await Sum()(1), await Sum()(2)
        root = await FxnOp(lambda a, b: a + b)(cut, kept)
    root.compute_grads(backward_fns={FxnOp: sending(a=None, b=0.0)})
    assert (cut.grad, kept.grad) == (None, 0.0)
    assert cut.op.ctx.get(cut.call_id, "grad_input", "skipped") == "skipped"


@asynchronous
async def test_overrides_go_by_precedence_and_must_match():
    async with compute_graph():
        leaf = await ConfigOp(1)()
        root = await named(FxnOp(lambda x: x), "mine")(leaf)
    keys = [root.op, "mine", "mlrun.stochastic.FxnOp", FxnOp, "FxnOp"]
    for first in range(len(keys)):
        root.compute_grads(backward_fns={keys[rank]: constant(rank) for rank in range(first, len(keys))})
        assert leaf.grad == first
    with pytest.raises(ValueError, match=r"matches no op.*Did you mean 'mine'"):
        root.compute_grads(backward_fns={"mien": constant(1)})
    with pytest.raises(ValueError, match="matches no op"):
        root.compute_grads(backward_fns={Op: constant(1)})


@asynchronous
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (sending(x=0), "'culprit'.*argument 2 is shorter than argument 1"),
        (sending(0, 0, x=0), "'culprit'.*argument 2 is longer than argument 1"),
        (sending(0), "Mismatch between grads.*'culprit'"),
        (sending(0, x=0, y=0), "Mismatch between grads.*'culprit'"),
        (sending(0, x={"a": [0]}), "Mismatched gradient structures for the result of 'settings'"),
    ],
)
async def test_a_wrong_backward_is_named(backward, message):
    async with compute_graph():
        config = await named(ConfigOp({"a": (1, 2)}), "settings")()
        culprit = await named(FxnOp(lambda x, *rest: 1), "culprit")(config, 5)
        root = await Sum()(culprit, await FxnOp(len)(config))
    with pytest.raises(ValueError, match=message):
        root.compute_grads(backward_fns={"culprit": backward})


@asynchronous
async def test_a_config_checks_nesting_but_not_container_types():
    async with compute_graph():
        config = await ConfigOp({"a": (1, 2)})()
        root = await FxnOp(lambda x: 0)(config)
    root.compute_grads(backward_fns={FxnOp: sending(x={"a": [3, 4]})})
    assert config.grad == {"a": [3, 4]}
    with pytest.raises(ValueError, match="Mismatched gradient structures"):
        root.compute_grads(backward_fns={FxnOp: sending(x={"a": 3})})


@asynchronous
async def test_results_inside_containers_are_unwrapped_and_linked():
    Pair = namedtuple("Pair", "left right")
    async with compute_graph():
        a, b = await Sum()(1), await Sum()(2)
        root = await FxnOp(lambda x: x["list"][0] + x["pair"].right)({"list": [a, 9], "pair": Pair(a, b)})
    root.compute_grads(backward_fns={FxnOp: sending(x={"list": [1, 0], "pair": [10, 100]})})
    assert (root.value, a.grad, b.grad) == (3, 11, 100)
    with pytest.raises(RuntimeError, match="args and kwargs must have the same run_id"):
        await FxnOp(pytest.fail)([a])


@asynchronous
async def test_indexing_and_unpacking_carry_gradients():
    async with compute_graph():
        whole = await ConfigOp((np.array([1.0, 2.0]), {"k": 3.0}))()
        array, table = whole
        root = await Sum()(array[1], array[1], table["k"])
    root.compute_grads(1.0)
    assert (root.value, whole.grad[0].tolist(), whole.grad[1]) == (7, [0, 2], {"k": 1})


@asynchronous
async def test_a_result_is_never_silently_mistaken_for_its_value():
    zero = await Sum()(0)
    assert not zero
    with pytest.raises(TypeError, match=r"Compare its \.value"):
        zero == 0  # noqa: B015


@asynchronous
async def test_an_op_called_within_an_op_has_its_own_call_id():
    class Outer(Op):
        async def forward(self):
            inner = await Sum()(1)
            self.ctx.update(get_call_id(), "inner", inner.call_id)

    result = await Outer()()
    assert result.op.ctx.get(result.call_id, "inner") == CallID(result.call_id.run_id, 1) != result.call_id


@asynchronous
async def test_which_graphs_share_a_run():
    @compute_graph()
    async def rollout(*terms):
        await asyncio.sleep(0)
        return await Sum()(*terms)

    async with compute_graph() as outer:
        nested = await rollout()
        gathered = await asyncio.gather(rollout(), rollout())
        branches = await asyncio.gather(rollout(nested), Sum()(), compute_graph(join=True)(Sum())())
        async with compute_graph(join=False) as apart:
            assert apart is not outer
    assert {each.call_id.run_id for each in (nested, *branches)} == {outer}
    assert len({outer, *(each.call_id.run_id for each in gathered)}) == 3


@asynchronous
async def test_overlapping_tasks_keep_their_own_mode():
    shared, entered, left = eval_mode(), asyncio.Event(), asyncio.Event()

    async def first():
        async with shared:
            await entered.wait()
        left.set()
        return is_training()

    async def second():
        before = is_training()
        async with shared:
            entered.set()
            await left.wait()
            return before, is_training()

    assert await asyncio.gather(first(), second()) == [True, (True, False)]
    assert is_training()


@asynchronous
async def test_a_run_dies_with_its_results():
    op = FxnOp(lambda: np.zeros(3))
    result = await op()
    result.compute_grads()
    value = weakref.ref(result.value)
    del result
    gc.collect()
    assert value() is None


def test_default_grads_keep_zeros_and_arrays():
    ones = np.ones(2)
    args, kwargs = assign_default_grads(([0.0], {"a": {"b": ones}}), [1, [2, 3]], {"a": {"b": ones, "c": 1}, "d": 1}, 7)
    assert args == [0.0, [7, 7]] and kwargs == {"a": {"b": ones, "c": 7}, "d": 7}


@asynchronous
async def test_mse_and_stop_grad():
    async with compute_graph():
        prediction, target = await ConfigOp(np.array([1.0, 4.0]))(), await ConfigOp({"y": [0.0, 1.0]})()
        loss = await MSELossOp()(prediction, (await StopGradOp()(target))["y"])
    loss.compute_grads(10.0)
    assert (loss.value, prediction.grad.tolist(), target.grad) == (5, [10, 30], None)


@asynchronous
async def test_a_forward_that_is_not_async_is_refused():
    class Plain(Op):
        def forward(self):
            return 1

    with pytest.raises(TypeError, match="must be `async def`"):
        await Plain()()


def test_importing_loads_no_heavy_library():
    code = "import sys, mlrun.stochastic; sys.exit(any(name in sys.modules for name in ('torch', 'hydra', 'rich')))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
