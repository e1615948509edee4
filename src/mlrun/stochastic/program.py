"""A stochastic program: ops held as attributes, and the async function that calls them."""

from collections.abc import Iterator
from typing import Any

from mlrun import nn
from mlrun.stochastic import trees
from mlrun.stochastic.autodiff import ModuleOp
from mlrun.stochastic.ops import Op
from mlrun.stochastic.torch_ops import TorchOp


class Program:
    """Subclass it, keep each ParamOp and ModuleOp in an attribute, and write `rollout`."""

    async def rollout(self) -> Any:
        """One episode. Returns its loss, a number or an op's result, or a dict of `loss` and other values to log."""
        raise NotImplementedError(f"{type(self).__name__} needs an `async def rollout(self)`")

    def expected_loss(self) -> float | None:
        """The exact mean loss at the current weights, if it is known. `mlrun gradcheck` then needs fewer samples."""
        return None


def trained_ops(program: Program) -> dict[str, ModuleOp]:
    """By attribute path. Ops without a name of their own get that path, and weights that no op trains are refused."""
    members = list(_members("", program, set()))
    for path, member in members:
        if isinstance(member, Op) and not vars(member).get("_named"):
            member.set_name(path)
    trained = {path: member for path, member in members if isinstance(member, ModuleOp)}
    covered = {id(tensor) for op in trained.values() for tensor in op.module.parameters()}
    for path, member in members:
        if isinstance(member, TorchOp) and any(each.requires_grad for each in member.module.parameters()):
            raise TypeError(
                f"{path} is a TorchOp, whose weights a run does not train. Write the module with mlrun.nn and use "
                "ModuleOp, which trains on every engine, or freeze it with requires_grad_(False)."
            )
        held = member.parameters() if isinstance(member, nn.Module) else [member]
        if any(isinstance(each, nn.Parameter) and each.requires_grad and id(each) not in covered for each in held):
            raise TypeError(f"{path} would not be trained. Wrap a Module in ModuleOp; for a Parameter use ParamOp.")
    if not trained:
        raise TypeError("there is nothing to train. Keep a ParamOp or a ModuleOp in an attribute of the program.")
    return trained


def _members(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or not isinstance(value, (*trees.CONTAINERS, Program, Op, nn.Module, nn.Parameter)):
        return
    seen.add(id(value))
    if isinstance(value, Op | nn.Module | nn.Parameter):
        yield path, value
    if not isinstance(value, ModuleOp | nn.Module | nn.Parameter):
        for name, child in trees.items(value) if isinstance(value, trees.CONTAINERS) else list(vars(value).items()):
            yield from _members(f"{path}.{name}" if path else str(name), child, seen)
