"""The ways in which a printed line spells a metric with several words, each rewritten as one name."""

import re

from mlrun.tasks.metric_names import SPLIT_WORDS, direction

_SPLIT = "|".join(SPLIT_WORDS)
# Words that make another metric of the one that follows. Others, as in "average loss", leave it what it is.
_KINDS = (
    "balanced|macro|micro|weighted|baseline|cv|oob|squared|absolute|percentage|root|f1|r2|auc|roc|pr|top[- ]?\\d|kl|"
    "recon|reconstruction|generator|discriminator|policy|value|actor|critic|aux|reg|regularization|box|cls"
)
_KIND_FIRST = re.compile(rf"(?<![\w/=.-])(?:(?:{_KINDS}) (?:mean )?)+(?P<name>[a-z]\w*)", re.IGNORECASE)
_SPLIT_LAST = re.compile(
    rf"(?<![\w/.@-])(?P<name>[a-z][\w@]*+) ?(?:\((?P<bracketed>{_SPLIT})\)"
    rf"|(?<= )(?:of (?:the )?\w+ )?(?:on|for) (?:the )?(?:\d+ )?(?P<split>{_SPLIT})\b(?: [a-z]+)??)"
    r"(?=\s*[:=]| is | was | \d)",
    re.IGNORECASE,
)
_VERB = re.compile(r"(?<![\w/.@-])(?P<name>[a-z][\w/@]*+) (?:is|was):? (?=[-.\d])", re.IGNORECASE)
_BOOSTING_ROUND = re.compile(r"^\[(\d+)\]\t")
_PLAIN = {
    "R^2": "r2",
    "R²": "r2",
    "R-squared": "r2",
    "learning rate": "learning_rate",
    "Learning rate": "learning_rate",
}
_BOOSTING_SET = re.compile(rf"\b({_SPLIT})(?:_(\d+))?(?:'s |(?<=\d)-)([\w@]+)")


def respelt(line: str) -> str:
    for phrase, name in _PLAIN.items():
        line = line.replace(phrase, name)
    if "\t" in line:  # XGBoost and LightGBM, which number their rounds and their validation sets
        line = _BOOSTING_SET.sub(_of_set, _BOOSTING_ROUND.sub(r"step \1 ", line))
    line = _KIND_FIRST.sub(_joined, line)
    return _VERB.sub(_with_colon, _SPLIT_LAST.sub(_split_first, line))


def _of_set(found: re.Match[str]) -> str:
    return "_".join(filter(None, found.group(1, 3, 2)))


def _joined(found: re.Match[str]) -> str:
    if not direction(found["name"]):
        return found[0]
    return re.sub(r"(?<=top)[- ]", "", found[0].lower()).replace(" ", "_")


def _split_first(found: re.Match[str]) -> str:
    return f"{found['bracketed'] or found['split']}_{found['name']}" if direction(found["name"]) else found[0]


def _with_colon(found: re.Match[str]) -> str:
    return f"{found['name']}: " if direction(found["name"]) else found[0]
