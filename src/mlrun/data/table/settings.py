"""`data=table`."""

from dataclasses import dataclass

from mlrun.data.dataset import DataRequest, Dataset
from mlrun.data.table.schema import TableSchema


@dataclass(frozen=True, kw_only=True)
class Table(TableSchema):
    def load(self, wanted: DataRequest) -> Dataset:
        from mlrun.data.table.loading import load_table  # pyarrow is slow to import

        return load_table(self, wanted)
