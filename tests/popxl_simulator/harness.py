"""The simulated popxl, imported without leaving it in sys.modules, and short ways to run a program on it."""

import sys

import numpy as np

from mlrun.engines.popxl import sim
from mlrun.popxl_simulator.errors import PopartError

__all__ = [
    "PopartError",
    "counters",
    "evaluate",
    "fed",
    "modules",
    "normal",
    "ops",
    "popxl",
    "stored",
    "with_gradients",
]


def _import_privately():
    finders, before = list(sys.meta_path), set(sys.modules)
    counters = sim.install()
    __import__("popxl.ops")
    modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "popxl"}
    sys.meta_path[:] = finders
    for name in modules.keys() - before:
        del sys.modules[name]
    return counters, modules


counters, modules = _import_privately()
popxl, ops = modules["popxl"], modules["popxl.ops"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def stored(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def fed(data):
    """A variable with one row of `data` on each replica."""
    return popxl.variable(data, replica_grouping=popxl.gir().replica_grouping(group_size=1))


def evaluate(build, *arrays, replicas=1):
    """Run build(*variables) once, in sequence. With several replicas each array has a row for each."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        result = build(*map(fed, arrays))
        single = isinstance(result, popxl.Tensor)
        streams = [stored(t) for t in ([result] if single else result)]
    with popxl.Session(ir, "ipu_model") as session:
        outputs = session.run()
    return outputs[streams[0]] if single else [outputs[stream] for stream in streams]


def with_gradients(function, *arrays, upstream=np.ones, replicas=1):
    """The function's value, then the gradient of each float input, given upstream(shape) for the value's."""

    def build(*inputs):
        graph = popxl.gir().create_graph(lambda *xs: function(*xs), *inputs)
        site = ops.call_with_info(graph, *inputs)
        (y,) = site.outputs
        info = popxl.transforms.autodiff(graph, grads_required=[t for t in graph.inputs if t.dtype.is_floating_point])
        dy = popxl.constant(upstream(y.shape), y.dtype)
        return [y, *ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))]

    return evaluate(build, *arrays, replicas=replicas)
