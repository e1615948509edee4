"""Builds the Program of a portable model."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence

from mlrun.autograd.tracing import require_same
from mlrun.config.schema import Config, Target
from mlrun.data.source import Microbatch
from mlrun.graph import Graph, Node, Program, State, UpdateProgram
from mlrun.optim.matrices import outer_on_tape
from mlrun.optim.rules import Rule
from mlrun.optim.update import Update
from mlrun.settings import SettingError
from mlrun.tasks.portable.forward import Forward
from mlrun.training.settings import TrainerSettings
from mlrun.training.updating import plan_update, update_program

log = logging.getLogger(__name__)

# For a mode, "train" or "eval": two different microbatches of each size that it meets.
# The same one twice, where the model is known to repeat itself.
Samples = Callable[[str], Iterable[tuple[Microbatch, Microbatch]]]


def compile_model(
    forward: Forward, samples: Samples, config: Config, trace: bool
) -> tuple[UpdateProgram, Update, State]:
    """`config` is as `with_rules` gives it."""
    for section, base in (("optimizer", "Rule"), ("scheduler", "Schedule")):
        if isinstance(getattr(config, section), Target):
            raise SettingError(
                f"{section}._target_",
                f"is only for a torch.nn.Module, unless it names a subclass of mlrun.optim.{base}. "
                f"Name such a class, or one of mlrun's {section}s.",
            )
    rule, trainer, weights = config.optimizer, config.trainer, forward.weights()
    assert isinstance(rule, Rule)
    if trace:
        return traced_program(forward, samples, rule, trainer)
    parameters = {name: tensor.requires_grad for name, tensor in forward.parameters.items()}
    buffers = [name for name in weights if name not in parameters]
    update = plan_update(rule, trainer, weights, parameters, buffers, lambda: _outer_matrices(forward, samples))
    update = dataclasses.replace(update, uneven=True)
    program, state = update_program(update, weights, forward.dtype.name)
    return program, update, state


def traced_program(
    forward: Forward, samples: Samples, rule: Rule, trainer: TrainerSettings
) -> tuple[Program, Update, State]:
    train, evaluate = (dict(_trace(forward, mode, *pair) for pair in samples(mode)) for mode in ("train", "eval"))
    wanted = [name for name, tensor in forward.parameters.items() if tensor.requires_grad]
    reached = [(graph, graph.gradient_path("objective", wanted)) for graph in train.values()]
    unused = [name for name in wanted if not any(graph.inputs.get(name) in path for graph, path in reached)]
    if unused and len(unused) < len(wanted):
        paths = ", ".join(name.removeprefix("model/") for name in unused)
        log.warning("The loss does not depend on %s, which will not be trained.", paths)
    parameters = {name: name in wanted and name not in unused for name in forward.parameters}
    written = list({name: 0 for graph in train.values() for name, _ in graph.outputs if name.startswith("model/")})
    train = {rows: _writing(graph, written, forward) for rows, graph in train.items()}
    update = plan_update(
        rule, trainer, forward.weights(), parameters, written, lambda: _outer_matrices(forward, samples)
    )
    base, state = update_program(update, forward.weights(), forward.dtype.name)
    predict = {rows: pruned for rows, graph in evaluate.items() if (pruned := _without_labels(graph))}
    return Program(**vars(base), train=train, eval=evaluate, predict=predict, unused=tuple(unused)), update, state


def _outer_matrices(forward: Forward, samples: Samples) -> set[str]:
    batch, _ = next(iter(samples("train")))
    return outer_on_tape(forward.objective(batch), forward.parameters)


def _trace(forward: Forward, mode: str, first: Microbatch, second: Microbatch) -> tuple[int, Graph]:
    graph = forward.trace(mode, first)
    if second is not first:
        require_same(graph, forward.trace(mode, second))
    return first.rows, graph


def _writing(graph: Graph, written: Sequence[str], forward: Forward) -> Graph:
    """With an output for each `written` buffer, which is its old value where this size of batch does not write it."""
    nodes, outputs = list(graph.nodes), dict(graph.outputs)
    for name in (name for name in written if name not in outputs):
        if name not in graph.inputs:
            buffer = forward.weights()[name]
            nodes.append(Node("input", (), (("name", name),), buffer.shape, buffer.dtype.name))
        outputs[name] = graph.inputs.get(name, len(nodes) - 1)
    return Graph(tuple(nodes), tuple(outputs.items()))


def _without_labels(graph: Graph) -> Graph | None:
    """The predictions of an eval Graph, unless the model needs the labels to make them."""
    pruned = Graph.of(graph.nodes, {name: index for name, index in graph.outputs if name.startswith("prediction")})
    return pruned if pruned.outputs and not any(name.partition("/")[0] == "y" for name in pruned.inputs) else None
