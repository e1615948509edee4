"""The torch tier: a user's torch.nn.Module with its loss, called as it is."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.batchnorm import _BatchNorm

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.arrays import convert_module, input_dtype, live_entry, load_weights, view_of
from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.backward_graph import mute
from mlrun.engines.torch.blocks import is_within, wrapped
from mlrun.engines.torch.devices import reseed, to_tensor
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.settings import TorchSettings
from mlrun.engines.torch.spilling import OnDemand, is_spilled, saving_nothing, spilled
from mlrun.errors import RunError
from mlrun.graph import State
from mlrun.tasks.calling import Loss, call_model, predictions
from mlrun.tasks.loss_checks import Proportions, cannot_cut
from mlrun.tasks.step_argument import takes_step, with_step
from mlrun.tasks.torch.built_in_loss import BuiltInLoss
from mlrun.tasks.torch.checkpointing import Recomputing, blocks_of, checkpointed_modules
from mlrun.tasks.torch.counting import Counting
from mlrun.tasks.torch.meta import initialize_meta
from mlrun.training.modes import kept_in_eval, set_mode
from mlrun.training.noise import step_of
from mlrun.training.terms import Reducer, Weighted, is_plain_mean, named_terms, objective


class UserModule(Network):
    """Without a `loss`, the module computes its own."""

    def __init__(self, module: torch.nn.Module, loss: Loss | None, dtype: str, ignore_index: int | None) -> None:
        initialize_meta(module)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.module, self.loss = convert_module(module, self.dtype), loss
        if isinstance(loss, torch.nn.Module):
            convert_module(loss, self.dtype)
        self._step = 0 if takes_step(module, loss) else None  # of the last call, if the loss or the model takes it
        self.row_is_leftover = False  # whether a microbatch of one row is the exception
        # Whether the loss is one mean that states no count, and whether any mean in it may then give the count.
        self.count_is_inferred, self.follows_means = not isinstance(loss, BuiltInLoss), True
        # Of the last call: whether it gave such a mean, and the targets of its cross-entropy.
        self.last_was_plain_mean = False
        self.predicted: Tensor | None = None
        self.parts: tuple[Any, ...] = ()  # the count of each mean in it
        self.proportions: Proportions | None = None
        self._untrained: dict[str, None] | None = None
        # Trained parameters that the user's code has frozen for now: as a checkpoint holds them, and as they are.
        self._paused, self._paused_now = list[str](), list[str]()
        self._reducer = Reducer(Tensor, self.dtype, torch.where, ignore_index)
        self._kept_in_eval = kept_in_eval(module)
        self.device, self._mode = torch.device("cpu"), ""
        self._call: Callable[..., Any] = module
        self.blocks: dict[str, torch.nn.Module] = {}
        self._wrappers = contextlib.ExitStack()
        self._users: dict[str, set[str]] = {}  # by parameter, the blocks that have used it while it was offloaded
        self.recomputing: Recomputing | None = None
        self.find_tensors()
        self._watch_attributes()

    def offload(self) -> None:
        """Leaves the parameters on the host, and the large ones in files, until they are sharded."""
        self.offloaded, self.blocks = True, blocks_of(self.module)
        for parameter in self.parameters.values():
            parameter.data = spilled(parameter.data.cpu())

    def place(self, device: torch.device, engine: TorchSettings | None = None) -> None:
        """With the `engine`'s checkpointing and compiling."""
        self.device, self._mode, self._call = device, "", self.module
        self.module._apply(lambda each: each if self.offloaded and isinstance(each, Parameter) else each.to(device))
        if isinstance(self.loss, torch.nn.Module):
            self.loss.to(device)
        self.find_tensors()
        self._wrappers.close()
        if engine is None:
            return
        checkpointed = checkpointed_modules(self.module, engine.checkpointed)
        if engine.compile and engine.uses_blocks:  # the compiler cannot follow what surrounds a block
            self._wrappers.enter_context(wrapped(self.blocks or checkpointed, self._compiled))
        elif engine.compile:
            self._call = torch.compile(self.module)
        if checkpointed:
            self.recomputing = self.recomputing or Recomputing(checkpointed, self.module, self.attributes, device)
            self._wrappers.enter_context(wrapped(checkpointed, self.recomputing.call))

    def materialize(self, batch: Microbatch) -> None:
        """Lazy layers make their parameters when they first see a batch."""
        if any(map(torch.nn.parameter.is_lazy, self.tensors().values())):
            with torch.no_grad():
                self.run("eval", batch, {})
            self.find_tensors()
            self._watch_attributes()

    def train_only(self, names: Collection[str]) -> None:
        """Freezing the others spares their backward pass."""
        self._untrained = dict.fromkeys(name for name in self.parameters if name not in names)
        for name in self._untrained:
            self.parameters[name].requires_grad_(False)

    def tensors(self) -> Tensors:
        return {**self.parameters, **self._buffers()}

    def weights(self) -> State:
        """No copy: they change as the module does. One that is not in the host's memory is read when asked for."""
        return {
            name: view_of(each) if each.is_cpu and not is_spilled(each) else live_entry(each)
            for name, each in self.tensors().items()
        }

    def load(self, state: State) -> None:
        load_weights(self.tensors(), state, self.dtype)
        self._input_dtype = input_dtype(self.module, self.dtype)

    def units(self) -> Mapping[str, Collection[str]]:
        """By what the rehearsal has shown. A parameter that it did not use belongs to the block that holds it."""
        units: dict[str, list[str]] = {path: [] for path in self.blocks}
        for name in self.parameters:
            path = next((path for path in self.blocks if is_within(name.removeprefix("model/"), path)), "")
            if path and self._users.get(name, set()) <= {path}:
                units[path].append(name)
        return units

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, Tensor]) -> Tensors:
        if mode != self._mode or self.module.training != (mode == "train"):
            self._mode = mode
            set_mode(self.module, mode == "train", self._kept_in_eval)
        # Copies, since the user's code may write to its inputs.
        inputs = {name: to_tensor(np.array(array), self.device) for name, array in batch.arrays.items()}
        self._step = None if self._step is None else step_of(batch)
        reseed(self.device, *batch.key, "forward")
        counting = Counting(self.follows_means)
        watching = counting if self.count_is_inferred and mode != "predict" else contextlib.nullcontext()
        caches = self.recomputing.without_caches() if self.recomputing else contextlib.nullcontext()
        with (
            self._surroundings(instead) as written,
            self._leftover_norms(mode, batch),
            self._freezing(),
            caches,
            self._on_demand(),
        ):
            terms, predicted = self.call(mode, inputs, watching)
        outputs = predicted if mode == "predict" else self._terms(terms, inputs, counting) | predicted
        if mode == "train":
            if self.proportions and (fault := self.proportions.fault(self.parts)):
                raise RunError(cannot_cut(fault))
            outputs |= objective(outputs, inputs["weight"]) | written
            # A mean over nothing is NaN, and so may its gradient be.
            if "divisor" in outputs and not isinstance(terms, Weighted) and not outputs["divisor"]:
                mute(outputs["objective"])
        return outputs

    def call(self, mode: str, inputs: Tensors, around_loss: AbstractContextManager[Any]) -> tuple[Any, Tensors]:
        """The loss terms and the predictions. It does nothing but call the module, so torch can export it."""
        y = self._as_model_takes(inputs, "y") if self.loss is None else nest("y", inputs)
        model, loss = with_step(self._call, self.loss, self._step)
        terms, output = call_model(model, loss, self._as_model_takes(inputs, "x"), y, mode, around_loss)
        return terms, predictions(output, Tensor, inputs["weight"].shape[0])

    def _terms(self, returned: Any, inputs: Tensors, counting: Counting) -> Tensors:
        loss = None if isinstance(returned, Weighted) else named_terms(returned)["loss"]
        outputs, self.parts = self._reducer.outputs(returned, inputs, counting.count_of(loss)), counting.parts_of(loss)
        self.predicted, self.last_was_plain_mean = counting.predicted, is_plain_mean(returned)
        return outputs

    def _as_model_takes(self, inputs: Tensors, part: str) -> Any:
        dtype = self._input_dtype
        return nest(part, {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()})

    def find_tensors(self) -> None:
        self.parameters: Tensors = {f"model/{path}": tensor for path, tensor in self.module.named_parameters()}
        persistent = self.module.state_dict(keep_vars=True)
        self._buffer_places = {
            f"model/{path}": (self.module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])
            for path, _ in self.module.named_buffers()
            if path in persistent
        }
        self._input_dtype = input_dtype(self.module, self.dtype)

    def _watch_attributes(self) -> None:
        self.roots = {"model": self.module} | ({} if isinstance(self.loss, BuiltInLoss | None) else {"loss": self.loss})
        self.attributes = Attributes(
            self.roots | {"paused": self._paused}, skip=lambda owner, name, value: name == "training"
        )

    def _buffers(self) -> Tensors:
        return {name: getattr(*place) for name, place in self._buffer_places.items()}

    def _compiled(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if self.offloaded else _compiled_call()(call, *args, **kwargs)

    @contextlib.contextmanager
    def _on_demand(self) -> Iterator[None]:
        if not self.offloaded:
            yield
            return
        fetching = OnDemand(self.parameters, self.device, self._users)
        with wrapped(self.blocks, fetching.block), fetching.within(""), fetching, saving_nothing():
            yield

    @contextlib.contextmanager
    def _freezing(self) -> Iterator[None]:
        """Keeps track of the parameters that the user's code freezes and unfreezes as it runs."""
        if self._untrained is None:
            yield
            return
        trained = {name: each for name, each in self.parameters.items() if name not in self._untrained}
        if self._paused != self._paused_now:  # a checkpoint has been loaded
            for name, parameter in trained.items():
                parameter.requires_grad_(name not in self._paused)
        yield
        self._paused[:] = self._paused_now = [name for name, each in trained.items() if not each.requires_grad]
        if thawed := next((name for name in self._untrained if self.parameters[name].requires_grad), None):
            raise RunError(
                f"{thawed.removeprefix('model/')} has been unfrozen, but it was frozen at launch and has no optimizer "
                "state. Build it trainable, and freeze it in `forward` until it is to train."
            )

    @contextlib.contextmanager
    def _leftover_norms(self, mode: str, batch: Microbatch) -> Iterator[None]:
        """A row that is left over at the end of a batch has no statistics, so BatchNorm uses the running ones."""
        if mode != "train" or batch.rows > 1 or not self.row_is_leftover:
            yield
            return

        def use_running(norm: Any, given: tuple[Tensor, ...]) -> None:
            norm.training = norm.training and given[0].numel() > norm.num_features

        norms = [each for each in self.module.modules() if isinstance(each, _BatchNorm)]
        with contextlib.ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(use_running))
                hooks.callback(setattr, norm, "training", norm.training)
            yield

    @contextlib.contextmanager
    def _surroundings(self, instead: Mapping[str, Tensor]) -> Iterator[Tensors]:
        """The module writes to copies of its buffers, which are reported, so that only an update changes them."""
        buffers, default, written = self._buffers(), torch.get_default_dtype(), Tensors()
        if any(map(torch.nn.parameter.is_lazy, buffers.values())):
            buffers = {}
        parameters = {name: self.parameters[name].data for name in instead if name in self.parameters}
        for name, data in parameters.items():
            self.parameters[name].data = instead[name].to(data.dtype)
        for name, tensor in buffers.items():
            setattr(*self._buffer_places[name], instead.get(name, tensor).detach().to(tensor.dtype, copy=True))
        torch.set_default_dtype(self.dtype)
        try:
            yield written
        finally:
            torch.set_default_dtype(default)
            for name, data in parameters.items():
                self.parameters[name].data = data
            for name, tensor in buffers.items():
                written[name] = getattr(*self._buffer_places[name]).detach()
                setattr(*self._buffer_places[name], tensor)
        for name, tensor in written.items():
            if self._mode != "predict" and tensor.shape != buffers[name].shape:
                raise ValueError(f"the buffer {name} changes shape. If it is a cache, register it as not persistent.")


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    """Blocks that are alike share their compiled code."""
    return torch.compile(lambda call, /, *args, **kwargs: call(*args, **kwargs))
