"""What the Session needs of a model."""

from collections.abc import Collection, Mapping
from typing import Protocol

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.settings import TorchSettings
from mlrun.graph import State


class Network(Protocol):
    module: torch.nn.Module  # what callbacks see. It holds all the parameters that may be sharded
    device: torch.device
    blocks: Mapping[str, torch.nn.Module]  # by path; blocks.py says what they are
    attributes: Attributes  # what the model keeps outside its tensors
    # Whether the parameters wait on the host, until they are sharded or a block needs them.
    offloaded: bool = False

    def place(self, device: torch.device, engine: TorchSettings) -> None:
        """Moves a network that was not made on the device, with the engine's checkpointing and compiling."""
        return

    def tensors(self) -> Tensors:
        """The live parameters and buffers, by State name."""

    def find_tensors(self) -> None:
        """Called once the parameters in `module` have been replaced."""

    def load(self, state: State) -> None: ...

    def units(self) -> Mapping[str, Collection[str]]:
        """By block, the State names of the parameters that are used nowhere else."""

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, torch.Tensor]) -> Tensors:
        """The outputs that graph/program.py names, with some weights replaced for the call. Changes no buffer."""
