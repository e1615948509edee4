"""The kinds of task, and what other packages may know of one without building it. It imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Kind:
    tier: str  # as it is printed, and recorded in run.json
    # These are "module:name" and imported on first use, since they may need torch.
    build: str = ""  # a function from TaskParts to the Task
    predictor: str = ""  # the Predictor class of a stored run
    runner: str = ""  # in place of both, for work that trains by itself: its OwnRunner class
    default_engine: str  # what `engine: auto` stands for
    computes_loss: bool = False  # and its metrics, so the `loss` and `metrics` sections do not apply
    has_loaders: bool = False  # so its data is known only by their lengths, and only by building the Task
    has_rows: bool = True  # False if it makes fresh data at every step, and so has no splits
    takes_any_length: bool = False  # of token sequences, and not only that of its training data
    can_overfit: bool = True  # so a sweep must not rank it by its training loss
    can_stack: bool = False
    knows_metrics: bool = True  # at launch, rather than only as they are reported
    cannot_predict: str = ""  # why, and what to do instead


PORTABLE = Kind(
    tier="portable",
    build="mlrun.tasks.portable.task:portable_task",
    predictor="mlrun.tasks.portable.predictor:PortablePredictor",
    default_engine="numpy",
    can_stack=True,
)
TORCH = Kind(
    tier="torch",
    build="mlrun.tasks.torch.task:torch_task",
    predictor="mlrun.tasks.torch.predictor:TorchPredictor",
    default_engine="torch",
    takes_any_length=True,
)
LIGHTNING = Kind(
    tier="lightning",
    build="mlrun.tasks.lightning.task:lightning_task",
    predictor="mlrun.tasks.lightning.predictor:LightningPredictor",
    default_engine="torch",
    computes_loss=True,
    has_loaders=True,
    takes_any_length=True,
)
ROLLOUTS = Kind(
    tier="portable",
    build="mlrun.tasks.rollouts.task:rollout_task",
    predictor="mlrun.tasks.rollouts.predictor:RolloutPredictor",
    default_engine="numpy",
    computes_loss=True,
    has_rows=False,
    can_overfit=False,  # its loss is the cost of fresh rollouts
    cannot_predict="trained a stochastic program, which has no inputs to {doing}. `mlrun show` has what it learnt, "
    "`mlrun export --out weights.safetensors` its weights, and mlrun.load(RUN).program runs it.",
)
COMMAND = Kind(
    tier="command",
    runner="mlrun.tasks.command.runner:CommandRunner",
    default_engine="command",
    computes_loss=True,
    has_rows=False,
    knows_metrics=False,
)


def recorded_kind(tier: str, data: str) -> Kind:
    """The kind of a stored run, from the `tier` and `data` of its run.json. Portable for a run that has not begun."""
    if data == "rollouts":
        return ROLLOUTS
    return next((kind for kind in (TORCH, LIGHTNING, COMMAND) if kind.tier == tier), PORTABLE)
