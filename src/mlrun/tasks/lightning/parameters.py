"""What a module may change about its parameters as it trains: which are frozen, their groups, and pending gradients."""

from typing import Any

import torch

from mlrun.tasks.lightning.logged_sums import moved


def parameter_state(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    named = dict(module.named_parameters())
    # Otherwise the next step begins by clearing them.
    pending = not module.automatic_optimization or trainer.fit_loop._should_accumulate()
    gradients = {name: each.grad for name, each in named.items() if pending and each.grad is not None}
    return {
        "frozen": [name for name, each in named.items() if not each.requires_grad],
        "gradients": moved(gradients, "cpu"),
        "groups": groups_of(trainer),
        "accumulation": trainer.accumulate_grad_batches,
    }


def restore_parameter_state(trainer: Any, saved: dict[str, Any]) -> None:
    frozen, trainer.accumulate_grad_batches = set(saved["frozen"]), saved["accumulation"]
    for name, parameter in trainer.lightning_module.named_parameters():
        parameter.requires_grad_(name not in frozen)
        parameter.grad = moved(saved["gradients"].get(name), parameter.device)


def regroup(trainer: Any, groups: list[list[list[str | None]]]) -> None:
    """Gives each optimizer the groups that it had, since `load_state_dict` fits no others."""
    named = dict(trainer.lightning_module.named_parameters())
    for optimizer, wanted, present in zip(trainer.optimizers, groups, groups_of(trainer), strict=False):
        if wanted != present and all(name in named for names in wanted for name in names):
            settings = [*optimizer.param_groups, *[optimizer.defaults] * len(wanted)]
            optimizer.param_groups = [
                group | {"params": [named[name] for name in names]}
                for group, names in zip(settings, wanted, strict=False)
            ]


def train_pretrained_parts(trainer: Any) -> list[str]:
    """`from_pretrained` gives a model in eval mode, where Lightning would leave it, to train without its dropout."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    trained = {id(each) for group in groups for each in group["params"]}
    woken = []
    for path, part in trainer.lightning_module.named_modules():
        arrived_so = not part.training and (not path or hasattr(type(part), "from_pretrained"))
        trains = arrived_so and any(each.requires_grad and id(each) in trained for each in part.parameters())
        if trains and not isinstance(part, torch.nn.Embedding):
            part.train()
            woken.append(f"model.{path}".rstrip("."))
    return woken


def groups_of(trainer: Any) -> list[list[list[str | None]]]:
    names = {id(each): name for name, each in trainer.lightning_module.named_parameters()}
    return [
        [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]
