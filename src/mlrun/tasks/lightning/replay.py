"""One rank's state beside Lightning's checkpoint, and how a resume gets back to it.

A resume runs the hooks that start a fit and an epoch again, since they may open files or build objects. It makes the
loaders as they were made, and reads them forward. What all that has changed is then overwritten with what was saved.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from mlrun.engines.torch.attribute_tree import checksum
from mlrun.engines.torch.attributes import Attributes, say_unsaved
from mlrun.engines.torch.devices import reseed
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.ranks import RANKS
from mlrun.tasks.lightning import loops
from mlrun.tasks.lightning.checkpoints import Store
from mlrun.tasks.lightning.logged_sums import logged_values, moved, restore_logged_values, restore_metrics
from mlrun.tasks.lightning.loops import Stock
from mlrun.tasks.lightning.parameters import groups_of, parameter_state, regroup, restore_parameter_state
from mlrun.tasks.lightning.position import Position
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.lightning.watching import watch_loaders, watch_objects

log = logging.getLogger(__name__)


class Replay:
    def __init__(self, project: Project, store: Store, trainer: Any, device: torch.device) -> None:
        self._project, self._store, self._trainer, self._device = project, store, trainer, device
        self._saved = store.rank_state()  # until it has been restored
        self._resuming, self._fitting = store.has_checkpoint, False
        self.watched: dict[str, Attributes] = {}  # the objects, and each split's loaders
        self._made: dict[str, dict[str, Any]] = {}  # how things stood when each split's loaders were made
        self._start: dict[str, Any] = {}  # and when this epoch's reading began
        self._built: set[str] = set()  # the weights that exist before any hook but `setup`
        self._named, self._made_by_hooks = set(project.unsaved), set[str]()
        loops.after_setup(trainer, self._loading)
        loops.around(trainer.fit_loop, "setup_data", lambda stock: self._making("train", stock))
        loops.around(loops.loop_of(trainer, "val"), "setup_data", lambda stock: self._making("val", stock))

    def reseed(self, *names: int | str) -> None:
        reseed(self._device, self._project.seed, RANKS.get().rank, self._trainer.current_epoch, *names)

    def reseed_alike(self, *names: int | str) -> None:
        """The same on every rank, for hooks that may draw weights, which DDP would not make equal again."""
        reseed(self._device, self._project.seed, *names)

    def saved(self, within_epoch: bool) -> dict[str, Any]:
        trainer = self._trainer
        self._say(self._unsaved())
        return {
            "made": dict(sorted(self._made.items())),
            "start": self._start if within_epoch else None,
            "now": {name: watched.changes() for name, watched in sorted(self.watched.items())},
            "late": [path for path in trainer.lightning_module.state_dict() if path not in self._built],
            "logged": logged_values(trainer),
            "metrics": moved(trainer._logger_connector._callback_metrics, "cpu"),
            "parameters": parameter_state(trainer),
        }

    def on_fit_start(self) -> None:
        self._fitting = True
        self.reseed_alike(0, "fit")

    def on_train_start(self, position: Position) -> None:
        """Before every other such hook."""
        trainer, period = self._trainer, self._trainer.reload_dataloaders_every_n_epochs
        if self._saved:
            for split, made in self._saved["made"].items():
                if made["epoch"] or split not in self._made:
                    self._make_again(split, made["epoch"], made["step"])
            self._made = dict(self._saved["made"])
            if "val" in self._made:
                loops.loop_of(trainer, "val")._last_val_dl_reload_epoch = self._made["val"]["reloaded"]
        elif period and position.epoch >= period:
            self._make_again("train", position.epoch - position.epoch % period, position.global_step)
        self.reseed_alike(0, "start")
        loops.set_epoch(trainer, position.place[0])

    def starting_epoch(self, position: Position, hooks: Stock) -> None:
        if not self._resuming:
            self._say(self._unsaved() if self._start else set())
        elif position.place[1] == 0:
            self._restore(position)
        elif self._saved:
            self._restore_start()
            regroup(self._trainer, self._saved["start"]["groups"])
        groups = groups_of(self._trainer)
        self.watched["objects"].accept()
        hooks()
        # What the hooks made for the last epoch and not for this one, a resume would never make.
        made, self._made_by_hooks = self._made_by_hooks, set(self.watched["objects"].unsaved())
        self._say(made - self._made_by_hooks)
        self._start = {"groups": groups}

    def starting_batches(self, position: Position, fetcher: Any, start: Stock, poll: Callable[[], Any]) -> None:
        """`poll` is called before each batch that is read forward."""
        if self._saved:
            self._restore_start()
            self._start = self._saved["start"]
        else:
            self._start |= {name: self.watched[name].changes() for name in ("objects", "train")}
        for watched in self.watched.values():
            watched.accept()
        self.reseed("order")
        start()
        fetcher.iterator = self._noting_first(fetcher.iterator)
        if self._resuming:
            # The only way to advance any loader, and its workers' generators with it.
            for index in range(position.place[1] if position.batch else 0):
                poll()
                self.reseed("batch", index)
                next(fetcher, None)
            self._restore(position)
        loops.set_batch(self._trainer, position.place[1])

    def _loading(self, load: Stock) -> None:
        trainer = self._trainer
        self.watched["objects"], self._built = watch_objects(trainer), set(trainer.lightning_module.state_dict())
        # Hooks may yet add layers and parameter groups, so the whole checkpoint is loaded after them.
        trainer._checkpoint_connector.restore_optimizers_and_schedulers = lambda: None
        strictly = trainer.strategy.load_model_state_dict
        with assigned(trainer.strategy, load_model_state_dict=lambda checkpoint, strict: strictly(checkpoint, False)):
            load()

    def _making(self, split: str, make: Stock) -> None:
        trainer = self._trainer
        if not loops.makes_loaders(trainer, split):
            return
        earlier = self._saved["made"].get(split) if self._saved else None
        if earlier and earlier["epoch"] == trainer.current_epoch:
            watch_objects(trainer).restore(earlier["objects"], self._device)
        objects = self.watched["objects"].changes()
        if self._fitting:  # `configure_optimizers` asks for them earlier, if it needs their length
            epoch = trainer.current_epoch if trainer.reload_dataloaders_every_n_epochs else 0
            reseed(self._device, self._project.seed, RANKS.get().rank, epoch, "order")
        make()
        reloaded = getattr(loops.loop_of(trainer, split), f"_last_{split}_dl_reload_epoch")
        self._made[split] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        self._made[split] |= {"objects": objects, "reloaded": reloaded}
        self.watched[split] = watch_loaders(trainer, split)

    def _make_again(self, split: str, epoch: int, step: int) -> None:
        trainer, loop = self._trainer, loops.loop_of(self._trainer, split)
        loops.set_epoch(trainer, epoch)
        loops.set_global_step(trainer, step)
        loop._combined_loader = None
        if split == "val":
            trainer.validating = True
        loop.setup_data()
        trainer.training = True

    def _restore_start(self) -> None:
        assert self._saved
        for name in ("objects", "train"):
            self.watched[name].restore(self._saved["start"][name], self._device)

    def _restore(self, position: Position) -> None:
        trainer, saved = self._trainer, self._saved
        self._saved, self._resuming = None, False
        if saved:
            regroup(trainer, saved["parameters"]["groups"])
        del trainer._checkpoint_connector.restore_optimizers_and_schedulers
        trainer._checkpoint_connector.restore(self._store.offer(training=True))
        trainer.logger.pending.clear()
        metrics = {name: torch.tensor(value) for name, value in position.metrics.items()}
        if saved:
            for name, watched in self.watched.items():
                watched.restore(saved["now"].get(name), self._device)
                watched.accept()
            restore_parameter_state(trainer, saved["parameters"])
            restore_logged_values(trainer, saved["logged"], self._device)
            metrics = moved(saved["metrics"], self._device)
        restore_metrics(trainer.lightning_module, position.torchmetrics)
        trainer._logger_connector._callback_metrics = metrics
        position.metrics, position.torchmetrics = {}, {}

    def _noting_first(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Not by `for`, which would start Lightning's loader again."""
        first = next(batches, None)
        if first is None:
            return
        sums: list[int] = []
        apply_to_collection(first, torch.Tensor, lambda each: sums.append(_checksum(each)), allow_frozen=True)
        if self._start.setdefault("first", sums) != sums:
            log.warning(
                "The training loader gives other batches than it did before the run stopped, so the rest of this epoch "
                "differs from an unbroken run's. It may depend on the weights, or on a generator without a seed."
            )
        yield first
        yield from iter(batches.__next__, None)

    def _unsaved(self) -> set[str]:
        return {name for watched in self.watched.values() for name in watched.unsaved()}

    def _say(self, unsaved: set[str]) -> None:
        if RANKS.get().rank == 0:
            say_unsaved(unsaved - self._named)
        self._named |= unsaved


def _checksum(tensor: torch.Tensor) -> int:
    return checksum(tensor) if tensor.layout == torch.strided and not tensor.is_nested else 0
