"""Every way in which a rollout can go, for a program whose only chance is a few discrete samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mlrun.data.keys import reseed_globals
from mlrun.stochastic.episodes import Episode, Episodes
from mlrun.stochastic.sampling import Outcomes

MAX_PATHS, MAX_CHOICES = 4096, 64
_NEGLIGIBLE = 1e-14  # the probability of a path that is left out

Choices = Mapping[Any, int]  # the value of each draw


class NotEnumerable(Exception):
    pass


class Path:
    """Follows the given choices and then the likeliest ones, noting the turns that it did not take."""

    def __init__(self, given: Choices) -> None:
        self._given = given
        self.choices: dict[Any, int] = {}
        self.probability = 1.0
        self.turns: list[Choices] = []
        self.listable = True

    def give_up(self) -> None:
        self.listable = False

    def choose(self, draw: Any, outcomes: Outcomes | None, sampled: Any) -> Any:
        chances = dict(outcomes or ())
        if not self.listable or not chances or len(self.choices) >= MAX_CHOICES:
            self.give_up()
            return sampled
        value = self._given[draw] if draw in self._given else max(chances, key=chances.__getitem__)
        if draw not in self._given:
            likely = (other for other, chance in chances.items() if self.probability * chance > _NEGLIGIBLE)
            self.turns += [{**self._given, **self.choices, draw: other} for other in likely if other != value]
        self.choices[draw] = value
        self.probability *= chances.get(value, 0.0)
        return value


def all_paths(episodes: Episodes, seed: int) -> list[Choices]:
    found: list[Choices] = []
    wave: list[Choices] = [{}]
    while wave:
        paths = _follow(episodes, (seed, "paths"), wave)[0]
        found += [path.choices for path in paths]
        wave = [turn for path in paths for turn in path.turns]
        if len(found) + len(wave) > MAX_PATHS:
            raise NotEnumerable
    # Chance that comes from anywhere else shows as another loss on the same path.
    first, second = ([each.values["loss"] for each in replay(episodes, (seed, again), found)[1]] for again in (0, 1))
    if first != second:
        raise NotEnumerable
    return found


def replay(episodes: Episodes, seed: tuple, choices: Sequence[Choices]) -> tuple[list[float], list[Episode]]:
    """The probability and the episode of each path, at the current weights."""
    paths, played = _follow(episodes, seed, choices)
    probabilities = [path.probability for path in paths]
    if [path.choices for path in paths] != list(choices) or abs(math.fsum(probabilities) - 1) > 1e-9:
        raise NotEnumerable
    return probabilities, played


def _follow(episodes: Episodes, seed: tuple, choices: Sequence[Choices]) -> tuple[list[Path], list[Episode]]:
    reseed_globals(*seed)
    paths = [Path(given) for given in choices]
    played = episodes.play(seed, len(paths), paths)
    if not all(path.listable for path in paths):
        raise NotEnumerable
    return paths, played
