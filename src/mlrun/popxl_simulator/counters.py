"""What a simulator can honestly count."""

from dataclasses import dataclass


@dataclass
class Counters:
    """Running totals for this process, and the footprint of the Session built last."""

    compilations: int = 0
    attachments: int = 0
    host_calls: int = 0
    collectives: int = 0
    weight_uploads: int = 0
    weight_downloads: int = 0
    variable_bytes_per_replica: int = 0
    on_chip_bytes_per_replica: int = 0
    remote_bytes_per_replica: int = 0


COUNTERS = Counters()
