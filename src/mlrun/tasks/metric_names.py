"""A script's names for its metrics: the split that each belongs to, and which way it is better."""

import functools
import re
from collections.abc import Collection

from mlrun.optim.schedules import Mode
from mlrun.runs.metric_log import POSITION

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validating", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LOWER_IS_BETTER = (
    "loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "mape", "nll", "logloss", "bpc", "bpb", "wer",
    "cer", "fid", "cost",
)  # fmt: skip
HIGHER_IS_BETTER = (
    "accuracy", "acc", "top1", "top5", "f1", "auc", "auroc", "precision", "recall", "r2", "score", "reward", "return",
    "bleu", "rouge", "iou", "miou", "dice", "map", "ndcg", "mrr", "psnr", "ssim",
)  # fmt: skip
_WORDS = "|".join(SPLIT_WORDS)
_PREFIX, _SUFFIX = re.compile(rf"({_WORDS})[/_.-](.+)", re.I), re.compile(rf"(.+?)[/_]({_WORDS})", re.I)


@functools.lru_cache(maxsize=4096)
def split_of(name: str) -> tuple[str | None, str]:
    """The split that a name gives, if any, and the rest: `val_loss`, `eval/loss` and `Loss/valid` are val and loss."""
    split = None
    if found := _PREFIX.fullmatch(name):
        split, name = SPLIT_WORDS[found[1].lower()], found[2]
    elif (found := _SUFFIX.fullmatch(name)) and direction(found[1]):
        split, name = SPLIT_WORDS[found[2].lower()], found[1]
    name = name.lower() if name.istitle() else name
    return split, f"{name}_logged" if name in POSITION else name


def filed_as(name: str, split: str | None = None) -> str:
    """As a run names it, such as val/loss. `split` is the one that its surroundings give."""
    own, rest = split_of(name)
    return f"{own or split or 'train'}/{rest}"


@functools.lru_cache(maxsize=4096)
def direction(name: str) -> Mode | None:
    """None unless it is named like a usual metric."""
    words = {form for word in re.split(r"[\W_]+", name.lower()) for form in (word, word.rstrip("0123456789"))}
    if words.intersection(LOWER_IS_BETTER):  # first, as in top1_error and dice_loss
        return "min"
    return "max" if words.intersection(HIGHER_IS_BETTER) else None


def monitor_among(asked: str | None, names: Collection[str]) -> str | None:
    """What `trainer.monitor` means among the names so far. One without a split means validation's before any other."""
    if asked is None:
        return "val/loss" if "val/loss" in names else None
    split, rest = split_of(asked)
    spelt = {name.lower(): name for name in names}
    meanings = [f"{each}/{rest}" for each in ([split] if split else ["val", "train", "test"])]
    return next((spelt[each.lower()] for each in meanings if each.lower() in spelt), meanings[0])
