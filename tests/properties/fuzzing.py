"""Seeded damage to files and values. A reader may succeed or give a short InputError, and nothing else."""

import copy
import random
import traceback

import pytest

import mlrun

LONGEST_MESSAGE = 2_500
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2.5,
    10**30,
    10**400,
    1e308,
    -1e308,
    float("nan"),
    "",
    "a",
    "\ud800",
    "../x",
    [],
    {},
]
ODD_VALUES += [[None], [[]], ["a"], [1], {"a": None}, {"a": {"b": 1}}, [{"a": 1}]]


def rounds(quick, long):
    return pytest.mark.parametrize("rounds", [quick, pytest.param(long, marks=pytest.mark.long)])


def damaged(content, draw, pieces=()):
    """With a few bytes changed, or spans cut, repeated or put in."""
    content = bytearray(content)
    for _ in range(draw.choice((1, 1, 2, 3, 8))):
        # Headers and footers say the most.
        size = len(content)
        start = draw.choice(
            (draw.randint(0, size), draw.randint(0, min(size, 64)), draw.randint(max(0, size - 64), size))
        )
        stop = start + draw.choice((0, 1, 1, 2, 4, 30))
        filling = [draw.randbytes(stop - start), b"", b"\0" * (stop - start), b"\xff" * (stop - start)]
        filling += [content[start:stop] * draw.choice((2, 50)), *(draw.choices(pieces, k=6) if pieces else ())]
        content[start : size if draw.random() < 0.03 else stop] = draw.choice(filling)
    return bytes(content)


def altered(document, draw, values=ODD_VALUES):
    """With one value, at any depth, taken out or replaced."""
    document = holder = copy.deepcopy(document)
    while holder:
        key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.8:
            holder = holder[key]
            continue
        if draw.random() < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(draw.choice(values))
        break
    return document


def assert_survives(rounds, attempt):
    """Calls `attempt` with a generator for each round. Each place that raises is listed once, with its first round."""
    faults = {}
    for number in range(rounds):
        try:
            attempt(random.Random(number))
        except mlrun.InputError as error:
            if len(str(error)) > LONGEST_MESSAGE:
                faults.setdefault("a long message", f"round {number}: {str(error)[:200]!r}")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((each for each in reversed(frames) if "/src/mlrun/" in each.filename), frames[-1])
            place = f"{frame.filename.rpartition('/mlrun/')[2]}:{frame.lineno} {type(error).__name__}"
            faults.setdefault(place, f"round {number}: {str(error)[:200]!r}")
    assert not faults, "\n".join(f"{place}, {first}" for place, first in sorted(faults.items()))
