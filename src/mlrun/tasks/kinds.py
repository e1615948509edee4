"""Telling which kind of model or data the user has brought, without importing torch for those who have not."""

from typing import Any, Literal

from mlrun import nn

Tier = Literal["portable", "torch", "lightning"]


def tier_of(kind: type) -> Tier | None:
    if issubclass(kind, nn.Module):
        return "portable"
    if _descends_from(kind, "LightningModule", "lightning"):
        return "lightning"
    return "torch" if _descends_from(kind, "Module", "torch") else None


def is_datamodule(given: Any) -> bool:
    return _descends_from(type(given), "LightningDataModule", "lightning")


def _descends_from(kind: type, name: str, library: str) -> bool:
    return any(base.__name__ == name and library in base.__module__.partition(".")[0] for base in kind.__mro__)
