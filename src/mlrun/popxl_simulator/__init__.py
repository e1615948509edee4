"""A strict simulator of popxl, Graphcore's IPU programming API (Poplar SDK 3.4), on NumPy."""

from ._install import install

__all__ = ["install"]
