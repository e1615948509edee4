"""What the `trainer` section means for data that comes from DataLoaders."""

import dataclasses
import logging
import math

from mlrun.config.interpolation import refers_to
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import Dataset, nest
from mlrun.data.loader_splits import LoaderSplit
from mlrun.graph import Arrays
from mlrun.settings import SettingError
from mlrun.tasks.loaders.loader import Batching, Loader
from mlrun.tasks.loaders.source import STREAM_EPOCH, LoaderBatches
from mlrun.training.engine import Engine
from mlrun.training.scores import main_output
from mlrun.training.settings import TrainerSettings

log = logging.getLogger(__name__)


def with_loader_source(config: Config, engine: Engine, data: Dataset, traced: bool) -> tuple[Config, LoaderBatches]:
    """The config with all that follows from the loaders filled in. A `traced` model needs a largest microbatch."""
    train, trainer = data.splits["train"], config.trainer
    assert isinstance(train, LoaderSplit)
    loader, defaults = train.loader, trainer.sized_for(train.size or Batching().batch_size)
    if loader.is_users:
        batching, joined = Batching(), _joined(trainer, loader)
    else:
        if trainer.shuffle and loader.is_stream:
            raise SettingError("trainer.shuffle", "cannot act on a stream. Remove it, and shuffle in the stream.")
        shuffle = not loader.is_stream and trainer.shuffle is not False
        batching, joined = Batching(defaults.batch_size or 1, shuffle, bool(trainer.drop_last)), 1
        trainer = dataclasses.replace(trainer, batch_size=batching.batch_size)
    source = LoaderBatches(data, config.seed, batching, joined, trainer.max_steps)
    source.classes = None if _chooses_outputs(config) else len(data.classes)
    if source.has_length:
        trainer = dataclasses.replace(trainer, epochs=defaults.epochs)
    elif not trainer.max_steps:
        raise SettingError("trainer.max_steps", "is needed, since the training data has no length. Set it.")
    elif trainer.epochs or trainer.validate_every_epochs:
        log.warning("The training data has no length, so %s steps count as an epoch.", f"{STREAM_EPOCH:,}")
    rows = math.ceil(source.batch_size / joined)
    share = engine.microbatch_size(source.batch_size, trainer.microbatch_size and min(trainer.microbatch_size, rows))
    size = trainer.microbatch_size or (share if share < rows else None)
    if traced and not size:
        size = max(loader.batched(batching).batch_size or 1, rows)
    if size:
        source.cut_to(size)
        source.draw(0)  # which refuses a batch that cannot be cut
    trainer = dataclasses.replace(trainer, microbatch_size=size)
    return dataclasses.replace(config, engine=engine, trainer=trainer), source


def with_models_classes(data: Dataset, config: Config, sample: Arrays) -> Dataset:
    """The targets read at launch need not show every class, so a model with more outputs than that is believed."""
    output = nest("prediction", sample)
    if not data.classes or not _chooses_outputs(config) or output is None:
        return data
    shape = main_output(output).shape
    if "y" not in sample or shape[:-1] != sample["y"].shape or shape[-1] <= len(data.classes):
        return data
    if data.numbered:
        problem = f"has {shape[-1]} outputs, but the data names {len(data.classes)} classes. Name one for each output."
        raise SettingError("model", problem)
    return dataclasses.replace(data, classes=tuple(range(shape[-1])), positive=None)


def _chooses_outputs(config: Config) -> bool:
    """Whether the model's number of outputs is the user's, and does not follow from the data."""
    return isinstance(config.model, Target) and not refers_to(config.model.keys, "data:num_outputs")


def _joined(trainer: TrainerSettings, loader: Loader) -> int:
    """How many batches of the user's own DataLoader make a step."""
    for key in ("shuffle", "drop_last"):
        if getattr(trainer, key) is not None:
            raise SettingError(f"trainer.{key}", "is set, but your DataLoader decides that. Remove it.")
    if not trainer.batch_size:
        return 1
    size = loader.batched(Batching()).batch_size
    if not size:
        raise SettingError("trainer.batch_size", "is set, but your batch sampler or stream decides that. Remove it.")
    if trainer.batch_size % size:
        raise SettingError(
            "trainer.batch_size",
            f"is {trainer.batch_size}, but your DataLoader makes batches of {size}. Remove it, or set it to a multiple "
            "to join several of those in a step.",
        )
    return trainer.batch_size // size
