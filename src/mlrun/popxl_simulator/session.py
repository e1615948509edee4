"""The host's side: compiling a program, feeding it, and moving variables to and from the simulated device."""

from __future__ import annotations

import math
import numbers
from typing import Any, Iterable, Mapping

import numpy as np

from .counters import COUNTERS
from .device import Device, host_copy_per_replica
from .dtypes import garbage, to_numpy
from .errors import PopartError
from .ir import Ir
from .memory import peak_bytes
from .plan import Value
from .read_only import ReadOnly
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Constant, Tensor, Variable
from .verify import verify


def _verify_device(ir: Ir, name: str) -> None:
    ipus = {op.ipu for graph in ir.main_graph._reachable() for op in graph._ops}
    if not ipus and not ir._resident_shards:
        raise RuntimeError("The Ir has no ops to compile.")
    if name not in ("cpu", "ipu_model", "ipu_hw"):
        raise ValueError(f"The device must be 'ipu_hw', 'ipu_model' or 'cpu', not {name!r}.")
    if name == "cpu":
        needed = (max(ipus, default=0) + 1) * ir.replication_factor
        if needed > 1:
            raise ValueError(f"The cpu device stands for one IPU, and this program needs {needed}.")
        if ir._buffers:
            raise PopartError("The cpu device has no remote buffers.")


def _reads_all_replicas(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


class Session(ReadOnly):
    ir: Ir

    def __init__(self, ir: Ir, device_desc: str = "cpu", weights_to_host_on_exit: bool = True) -> None:
        _verify_device(ir, device_desc)
        verify(ir)
        ir._frozen = True
        self.ir, self._device = ir, Device(ir)
        self._download_on_exit = weights_to_host_on_exit
        self._input_streams, self._output_streams = ir.get_all_h2d_streams(), ir.get_all_d2h_streams()
        self._leading_axes = tuple(size for size in (ir.num_host_transfers, ir.replication_factor) if size > 1)
        self._depth = 0
        self._host_is_stale = False
        self._downloaded: dict[Variable, Value] = {}
        COUNTERS.compilations += 1
        COUNTERS.variable_bytes_per_replica = self._device.variable_bytes()
        COUNTERS.on_chip_bytes_per_replica = self._device.variable_bytes() + peak_bytes(ir)
        COUNTERS.remote_bytes_per_replica = self._device.remote_bytes()

    @property
    def is_attached(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> Session:
        self._depth += 1
        if self._depth == 1:
            COUNTERS.attachments += 1
            self.weights_from_host()
        return self

    def __exit__(self, exc_type: object, exc_value: object, exc_tb: object) -> None:
        if self._depth == 1:
            if exc_type is None and self._download_on_exit:
                self.weights_to_host()
            self._device.detach()
        self._depth -= 1

    def _require_attached(self) -> None:
        if not self.is_attached:
            raise ValueError("The session is not attached to its simulated device. Call this inside `with session:`.")

    def expected_inputs(self) -> set[HostToDeviceStream]:
        return set(self._input_streams)

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        return {s: garbage(self._leading_axes + s.shape, s.dtype.as_numpy()) for s in self._output_streams}

    def run(
        self, inputs: Mapping[HostToDeviceStream, Any] | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, np.ndarray]:
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs, downcast_inputs)
        return outputs

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, Any] | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        self._require_attached()
        # Copied, since a variable may come to hold a row of an array that the caller goes on to change.
        fed = {s: np.array(to_numpy(data, None, downcast_inputs), order="C") for s, data in (inputs or {}).items()}
        rows = self._as_rows("input", fed, self._input_streams)
        rows.update(self._as_rows("output", outputs or {}, self._output_streams))
        COUNTERS.host_calls += 1
        self._host_is_stale = True
        self._device.run(rows)

    def _as_rows(self, role: str, arrays: Mapping[Any, np.ndarray], expected: set[Any]) -> dict[Stream, np.ndarray]:
        if arrays.keys() != expected:
            given = set(arrays)
            raise ValueError(
                f"Unexpected {role}s: {list(given - expected)}. Missing {role}s: {list(expected - given)}."
            )
        rows = {}
        for stream, array in arrays.items():
            self._verify_shape(stream, array)
            if array.dtype != stream.dtype.as_numpy():
                raise PopartError(f"The {role} for {stream} has type {array.dtype}, and popxl does not cast it.")
            row = (self.ir.replication_factor, *stream.shape)
            if array.size < self.ir.num_host_transfers * math.prod(row) or not array.flags.c_contiguous:
                raise PopartError(f"The {role} for {stream} is too small or not contiguous; the SDK would overrun it.")
            rows[stream] = array.reshape(-1, *row)
        return rows

    def _verify_shape(self, stream: Stream, array: np.ndarray) -> None:
        """As loose as the SDK: spare transfers pass, and so does any array with nothing after its leading axes."""
        leading = len(self._leading_axes)
        fits = array.ndim >= leading
        if fits and self.ir.num_host_transfers > 1:
            fits = len(array) >= self.ir.num_host_transfers
        if fits and self.ir.replication_factor > 1:
            fits = array.shape[leading - 1] == self.ir.replication_factor
        if not fits or (array.squeeze().ndim > leading and array.shape[leading:] != stream.shape):
            raise ValueError(f"{stream} needs shape {self._leading_axes + stream.shape}, not {array.shape}.")

    def weights_from_host(self) -> None:
        self._require_attached()
        COUNTERS.weight_uploads += 1
        self._device.upload()
        self._host_is_stale = False

    def weights_to_host(self) -> None:
        self._require_attached()
        COUNTERS.weight_downloads += 1
        self._downloaded = self._device.download()
        for variable, value in self._downloaded.items():
            firsts = [value[members[0]] for members in variable.replica_grouping._members]
            variable._data[...] = np.stack(firsts).reshape(variable.shape_on_host)
        self._host_is_stale = False

    def _require_compiled(self, variable: Variable) -> None:
        if variable not in self._device.variables:
            raise PopartError(f"{variable} is not in the compiled program: the SDK deletes variables that no op uses.")

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
        """Walks `tensors` twice and returns views of the host's buffers, as the SDK does."""
        for t in tensors:
            if not isinstance(t, (Constant, Variable)):
                raise TypeError(f"{t} is not of type Constant or Variable, so it has no data on the host.")
            if isinstance(t, Variable):
                self._require_compiled(t)
                if self.is_attached and self._host_is_stale:
                    self.weights_to_host()
        return {t: self._host_data(t) for t in tensors}

    def _host_data(self, t: Any) -> np.ndarray:
        if isinstance(t, Constant):
            return t._data.copy()
        if _reads_all_replicas(t):
            return np.stack(self._downloaded.get(t) or host_copy_per_replica(t))
        return t._data[...]

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """When attached this uploads every variable, so the others return to their last downloaded values."""
        for variable, data in tensors.items():
            if not isinstance(variable, Variable):
                raise TypeError(f"Tensor {variable.id} is not of type Variable, so it cannot be written.")
            self._require_compiled(variable)
            if isinstance(data, numbers.Number):
                data = np.array(data).astype(variable.dtype.as_numpy())
            if data.dtype != variable.dtype.as_numpy():
                raise TypeError(f"{variable} cannot be written with data of type {data.dtype}.")
            if data.shape != variable.shape_on_host:
                raise ValueError(f"{variable} needs data of shape {variable.shape_on_host}, not {data.shape}.")
            if _reads_all_replicas(variable):
                raise NotImplementedError(f"{variable} cannot be written, because it retrieves 'all_replicas'.")
            variable._data[...] = data
        if self.is_attached:
            self.weights_from_host()
