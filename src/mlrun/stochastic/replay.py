"""Rollouts with their samples fixed: every way that a small program can go, or one way again at other weights."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.data.keys import reseed_globals
from mlrun.stochastic.episodes import Episode, Episodes
from mlrun.stochastic.sampling import Outcomes

MAX_PATHS, MAX_CHOICES = 4096, 64
_NEGLIGIBLE = 1e-14  # the probability of a path that is left out

Choices = Mapping[Any, int]  # the value of each draw


class NotEnumerable(Exception):
    pass


class Held:
    """Notes a rollout's samples. Given an earlier one's, it repeats them, and finds how much likelier they now are."""

    def __init__(self, earlier: "Held | None" = None) -> None:
        self._earlier = earlier.samples if earlier else {}
        self.samples: dict[Any, tuple[Any, float]] = {}
        self.log_ratio = 0.0

    def give_up(self) -> None:
        """Other chance repeats by its seed."""

    def choose(self, draw: Any, sampled: Any, outcomes: Callable, log_prob: Callable[[Any], float | None]) -> Any:
        value, before = self._earlier.get(draw, (sampled, None))
        if np.shape(value) != np.shape(sampled) or (now := log_prob(value)) is None:
            return sampled
        self.samples[draw] = value, now
        self.log_ratio += 0.0 if before is None else now - before
        return copy.copy(value) if now > -math.inf else sampled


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

    def choose(self, draw: Any, sampled: Any, outcomes: Callable[[], Outcomes | None], log_prob: Callable) -> Any:
        chances = dict(outcomes() or ())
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
