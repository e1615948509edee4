"""Small helpers for the sentences that mlrun prints."""


def plural(count: int, noun: str) -> str:
    """The count with its noun, as in "1 run" and "2,000 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
