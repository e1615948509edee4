"""Training with each parameter, and its gradient, divided among a group of ranks by torch's `fully_shard`."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

from mlrun.engines.torch.blocks import wrapped
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.ranks import Ranks
from mlrun.engines.torch.shard_group import local
from mlrun.engines.torch.spilling import tensors_in
from mlrun.errors import RunError

_IDLE = -1  # in the place of a block's number: the forward pass has ended without a gradient
_ENDED = -2


class _Unit(torch.nn.Module):
    """What `fully_shard` is given in the place of a block.

    Its children share their tables of parameters with the model's modules, so the model computes with what torch
    gathers, and is as it was once its own parameters are put back.
    """

    def __init__(self, owners: Sequence[torch.nn.Module], inner: Sequence["_Unit"] = ()) -> None:
        super().__init__()
        self.inner = torch.nn.ModuleList(inner)
        self.tables = torch.nn.ModuleList(torch.nn.Module() for _ in owners)
        for table, owner in zip(self.tables, owners, strict=True):
            table._parameters = owner._parameters

    def forward(self, call: Callable[..., Any], *args: Any) -> Any:
        return call(*args)


class Sharding:
    """Every rank runs the same blocks at the same time, since each block's weights are gathered from all of them.

    It gives the model new parameters, which have no values until they are loaded.
    """

    def __init__(self, network: Network, ranks: Ranks, group_size: int, device: torch.device) -> None:
        self._network, self._ranks, self._device, self._exits = network, ranks, device, contextlib.ExitStack()
        shape = (group_size,) if group_size == ranks.size else (ranks.size // group_size, group_size)
        self._mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        self._places: dict[str, list[tuple[torch.nn.Module, str]]] = _places_of(network)
        self._muted, self._used, self._hooked = False, set[str](), set[str]()
        self._losses: list[torch.Tensor] = []  # of the last forward pass
        originals = {name: self._current(name) for name in self._places}
        self._exits.enter_context(assigned(network, offloaded=False))
        self._exits.callback(self._put_back, originals)
        units = network.units()
        self._paths = list(units)
        self._names = {**units, "": [name for name in originals if not any(name in own for own in units.values())]}
        self._units = {path: self._shard(names, ()) for path, names in units.items()}
        self._units[""] = self._shard(self._names[""], list(self._units.values()))
        self._parameters = {name: self._current(name) for name in originals}
        for name, original in originals.items():
            if original.requires_grad:
                self._exits.enter_context(original.register_hook(functools.partial(_refuse_alias, name)))
        self._units[""].set_reduce_scatter_unused_params(True)
        self._exits.enter_context(wrapped({path: network.blocks[path] for path in units}, self._call_block))
        network.find_tensors()

    def close(self) -> None:
        """The model has its whole parameters again, with the values that they had before."""
        self._exits.close()

    def forward(self, run: Callable[[], Tensors]) -> Tensors:
        """`run` is one forward pass of the whole model, with its loss."""
        outputs = Tensors()

        def losses() -> list[torch.Tensor]:
            try:
                outputs.update(run())
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" in str(error):
                    raise _not_gathered("a parameter").with_traceback(error.__traceback__) from None
                raise
            return [outputs[name] for name in ("objective", "term/loss") if name in outputs]

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # of writing to a view, and nothing does
            self._losses = [each for each in self._call_unit("", losses) if each.requires_grad]
        self._agree(_ENDED if self._losses else _IDLE)
        if not self._losses:
            self._units[""].reshard()
        return outputs

    def backward(self, loss: torch.Tensor | None) -> None:
        """Without a `loss`, this rank goes through the pass only for the others' sake, and adds zeros."""
        losses, self._losses, self._muted = self._losses, [], loss is None
        if loss is not None:
            loss.backward()
        elif losses:
            losses[0].sum().backward()

    def end_step(self) -> None:
        """Afterwards `.grad` is the sum over all ranks, or None if none used the parameter."""
        used = self._ranks.decide([], [name in self._used for name in self._parameters])
        self._used.clear()
        whole = []
        for parameter, was_used in zip(self._parameters.values(), used, strict=True):
            if not was_used:
                parameter.grad = None
            elif local(parameter) is parameter:
                whole.append(parameter)
        grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in whole]
        for parameter, total in zip(whole, self._ranks.add_up(grads), strict=True):
            parameter.grad = total

    def _current(self, name: str) -> Any:
        owner, key = self._places[name][0]
        return owner._parameters[key]

    def _shard(self, names: Collection[str], inner: Sequence[_Unit]) -> Any:
        unit: Any = _Unit(list(dict.fromkeys(owner for name in names for owner, _ in self._places[name])), inner)
        for name in names:  # the values are loaded afterwards, so no rank reads more than its rows
            before = self._current(name)
            self._replace(name, torch.nn.Parameter(torch.empty_like(before, device=self._device), before.requires_grad))
        others = set(unit.tables.parameters()) - _divisible([self._current(name) for name in names])
        # The root's weights are needed again as soon as the forward pass ends.
        fully_shard(unit, mesh=self._mesh, ignored_params=others, reshard_after_forward=names is not self._names[""])
        # Each loss is weighted for the whole batch already, so gradients are summed.
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_gradient_divide_factor(1.0)
        return unit

    def _replace(self, name: str, parameter: Any) -> None:
        for owner, key in self._places[name]:
            owner._parameters[key] = parameter

    def _put_back(self, originals: Tensors) -> None:
        for name, parameter in originals.items():
            self._replace(name, parameter)
        self._network.find_tensors()

    def _call_block(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._agree(self._paths.index(path))
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]

        def with_inputs(*hooked: torch.Tensor) -> Any:
            """Torch reduces the block's gradients once it has those of these inputs. It sees no others to copy."""
            instead = {id(each): new for each, new in zip(given, hooked, strict=True)}
            options = {name: instead.get(id(each), each) for name, each in kwargs.items()}
            return _without_views(call(*(instead.get(id(each), each) for each in args), **options))

        return self._call_unit(path, with_inputs, *given)

    def _call_unit(self, path: str, call: Callable[..., Any], *args: Any) -> Any:
        def gathered(*args: Any) -> Any:
            parameters = {name: self._current(name) for name in self._names[path]}
            for name, parameter in parameters.items():
                if parameter.requires_grad and name not in self._hooked:
                    self._hooked.add(name)
                    self._exits.enter_context(parameter.register_hook(functools.partial(self._counted, name)))
                    self._exits.enter_context(parameter.register_post_accumulate_grad_hook(_densify))
            result = call(*args)
            for name, parameter in parameters.items():  # which the model may have frozen or unfrozen
                if parameter.requires_grad != self._parameters[name].requires_grad:
                    self._parameters[name].requires_grad_(parameter.requires_grad)
            return result

        return self._units[path](gathered, *args)

    def _counted(self, name: str, grad: torch.Tensor) -> torch.Tensor:
        if self._muted:
            return torch.zeros_like(grad)
        self._used.add(name)
        return grad

    def _agree(self, number: int) -> None:
        """Ranks that gathered different blocks would exchange each other's weights, or wait for ever."""
        extremes = torch.tensor([number, -number], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        highest, lowest = int(extremes[0]), -int(extremes[1])
        if highest != lowest:
            what = f"runs {self._paths[highest]}" if highest >= 0 else "has a gradient"
            raise RunError(
                f"engine.shard needs every microbatch to run the same blocks, but not every one {what}. "
                "Make that choice inside a block that always runs, or set engine.shard=false."
            )


def _places_of(network: Network) -> dict[str, list[tuple[torch.nn.Module, str]]]:
    """By State name, every module that holds the parameter, and its name there."""
    names, places = {id(each): name for name, each in network.tensors().items()}, collections.defaultdict(list)
    for owner in network.module.modules():
        for key, parameter in owner._parameters.items():
            if parameter is not None:
                places[names[id(parameter)]].append((owner, key))
    return dict(places)


def _divisible(parameters: Sequence[torch.Tensor]) -> set[torch.Tensor]:
    """Those that `fully_shard` takes together: real tensors with rows, of which the trained ones have one dtype."""
    plain = [
        each for each in parameters if each.ndim and each.numel() and each.is_floating_point() and each.is_contiguous()
    ]
    sizes = collections.Counter[torch.dtype]()
    for each in plain:
        sizes[each.dtype] += each.numel() if each.requires_grad else 0
    return {each for each in plain if not each.requires_grad or each.dtype == sizes.most_common(1)[0][0]}


def _without_views(output: Any) -> Any:
    """Writing to a view in place would drop the hook that gathers the weights for the backward pass."""
    if not any(each.requires_grad and each._base is not None for each in tensors_in(output)):
        return output
    return tree_map_only(torch.Tensor, lambda each: each.clone() if each._base is not None else each, output)


def _densify(parameter: torch.Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


def _refuse_alias(name: str, grad: torch.Tensor) -> None:
    raise _not_gathered(name.removeprefix("model/"))


def _not_gathered(parameter: str) -> RunError:
    return RunError(
        f"The model uses {parameter} where engine.shard has not gathered it: through a reference of its own, or "
        "outside its block. Read it from its module in each call of that block, or set engine.shard=false."
    )
