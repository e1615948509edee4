"""Tells whoever waits for a long check how far it has got."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_SECONDS, LONGEST_SECONDS = 2.0, 30.0  # of silence; each is twice the one before


def with_progress(items: Collection[T], doing: str) -> Iterator[T]:
    """Yields the items, and logs the time that is left. Each should take about as long."""
    began = spoke = time.monotonic()
    silence = FIRST_SECONDS
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - spoke >= silence:
            left = (now - began) / done * (len(items) - done)
            shown = f"{left / 60:.0f} minutes" if left > 100 else f"{max(left, 1):.0f} s"
            log.info("%s: %d%%, about %s left.", doing, 100 * done // len(items), shown)
            spoke, silence = now, min(2 * silence, LONGEST_SECONDS)
        yield item


@contextlib.contextmanager
def quietly(name: str = "mlrun") -> Iterator[None]:
    """Silences a logger's notices, as when they have been given once already. Progress is still logged."""
    logger = logging.getLogger(name)
    levels = logger.level, log.level
    log.setLevel(log.getEffectiveLevel())
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(levels[0])
        log.setLevel(levels[1])
