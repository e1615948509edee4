"""What the Session needs of a model."""

from collections.abc import Collection, Mapping
from typing import Protocol

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.lowering import Tensors
from mlrun.graph import State


class Network(Protocol):
    module: torch.nn.Module  # what callbacks see. It holds all the parameters that may be sharded
    blocks: Mapping[str, torch.nn.Module]  # by path; blocks.py says what they are
    # Whether the parameters wait on the host, until they are sharded or a block needs them.
    offloaded: bool = False

    def tensors(self) -> Tensors:
        """The live parameters and buffers, by State name."""

    def find_tensors(self) -> None:
        """Called once the parameters in `module` have been replaced."""

    def load(self, state: State) -> None: ...

    def units(self) -> Mapping[str, Collection[str]]:
        """By block, the State names of the parameters that are used nowhere else."""

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, torch.Tensor]) -> Tensors:
        """The outputs that graph/program.py names, with some weights replaced for the call. Changes no buffer."""
