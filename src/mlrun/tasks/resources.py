"""What one run needs of a machine. Listings read this, so it imports nothing heavy."""

from dataclasses import dataclass

from mlrun.settings import Count, Index


@dataclass(frozen=True)
class Resources:
    devices: Count = 1  # on each node
    nodes: Count = 1
    threads: Index = 0  # for each device; 0 if the user has not said
    gpu: bool = False  # whether its engine can use one
    simulated: bool = False
    in_process: bool = True  # whether mlrun's own process trains, with its imports and on its devices
    gpus_each: Count = 1  # for each device: a process of its own starts its own ranks
    exclusive: bool = False  # whether two at once would write the same files
    gpus_key: str = "engine.devices"  # the setting that asks for more GPUs
    nodes_key: str = "engine.num_nodes"  # and for more nodes; empty if it cannot have more
