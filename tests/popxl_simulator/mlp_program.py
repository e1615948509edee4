"""Data-parallel training of a 64-128-10 network with Adam, as an ordinary popxl program.

It needs only NumPy and runs on Python 3.8. As a script it times 900 steps on 4 simulated replicas.
"""

import time

import numpy as np

SHAPES = [(64, 128), (128,), (128, 10), (10,)]
BATCH, STEPS_PER_CALL, RATE = 128, 10, 1e-3


def make_problem(steps):
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in SHAPES]
    x = rng.normal(size=(steps, BATCH, 64)).astype(np.float32)
    return weights, x, x[..., :10].argmax(-1).astype(np.int32)


def train(popxl, weights, x, y, replicas, shard):
    """The trained weights and each step's loss."""
    ops, collectives = popxl.ops, popxl.ops.collectives
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = STEPS_PER_CALL

    def loss_of(inputs, labels, w1, b1, w2, b2):
        logits = ops.relu(inputs @ w1 + b1) @ w2 + b2
        return ops.nll_loss(logits - ops.logsumexp(logits, 1, True), labels, reduction="sum", log_prob=True) / BATCH

    def step(*state: popxl.TensorByRef):
        count, parameters, firsts, seconds = state[0], state[1:5], state[5:9], state[9:]
        whole = [collectives.replicated_all_gather(p) for p in parameters] if shard else parameters
        arguments = [ops.host_load(x_stream), ops.host_load(y_stream), *whole]
        forward = ir.create_graph(loss_of, *arguments)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[2:])
        site = ops.call_with_info(forward, *arguments)
        ops.host_store(loss_stream, site.outputs[0])
        gradients = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))
        count += 1
        for index, local in enumerate(gradients):
            p, m, v = parameters[index], firsts[index], seconds[index]
            if shard:
                g = collectives.replicated_reduce_scatter(local, "add", None, True)
            else:
                g = collectives.replicated_all_reduce(local)
            ops.var_updates.copy_var_update_(m, 0.9 * m + 0.1 * g)
            ops.var_updates.copy_var_update_(v, 0.999 * v + 0.001 * g * g)
            p += -RATE * (m / (1 - 0.9**count)) / (ops.sqrt(v / (1 - 0.999**count)) + 1e-8)

    with ir.main_graph, popxl.in_sequence():
        x_stream = popxl.h2d_stream((BATCH // replicas, 64), popxl.float32)
        y_stream = popxl.h2d_stream((BATCH // replicas,), popxl.int32)
        loss_stream = popxl.d2h_stream((), popxl.float32)
        arrays = [*weights, *map(np.zeros_like, weights * 2)]
        made = [popxl.replica_sharded_variable(a) if shard else [popxl.variable(a)] * 2 for a in arrays]
        state = [popxl.variable(0.0), *(on_chip for _, on_chip in made)]
        ops.repeat(ir.create_graph(step, *state), STEPS_PER_CALL, *state)

    leading = (-1, STEPS_PER_CALL, replicas) if replicas > 1 else (-1, STEPS_PER_CALL)
    x, y = x.reshape(*leading, *x_stream.shape), y.reshape(*leading, *y_stream.shape)
    with popxl.Session(ir, "ipu_model") as session:
        losses = [session.run({x_stream: x[call], y_stream: y[call]})[loss_stream] for call in range(len(x))]
    return [session.get_tensor_data(handle) for handle, _ in made[:4]], np.reshape(losses, (-1, replicas)).sum(1)


if __name__ == "__main__":
    from mlrun.engines.popxl import sim

    counters = sim.install()
    import popxl.ops

    for shard in (False, True):
        problem, start, calls = make_problem(900), time.perf_counter(), counters.host_calls
        _, losses = train(popxl, *problem, replicas=4, shard=shard)
        print(
            f"shard={shard}: {time.perf_counter() - start:.1f} s simulated, loss {losses[0]:.3f} to {losses[-1]:.3f}, "
            f"{counters.host_calls - calls} host calls, {counters.on_chip_bytes_per_replica} bytes per replica"
        )
