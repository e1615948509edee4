"""From LLVM's text to functions in this process. The only file that uses llvmlite, which loads on first use."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mlrun.compiler.cache import cached
from mlrun.compiler.codegen import function_body
from mlrun.compiler.kernels import Kernel
from mlrun.compiler.tiling import Tiling, Vectors, choose_tiling


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vectors(self) -> Vectors:
        features = self.features.split(",")
        if "+avx512bw" in features:
            return Vectors(64, 32)
        return Vectors(32 if "+avx" in features else 16, 16 if self.triple.startswith("x86") else 32)


class Native(NamedTuple):
    address: int
    tiling: Tiling


# Both last as long as the process, so the layers of a model and the trials of a sweep share their kernels.
_KERNELS: dict[tuple[Processor, Kernel], Native] = {}
_LOADED: list[Any] = []


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding  # type: ignore[import-untyped]

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def this_processor() -> Processor:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems LLVM knows only the name
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_kernels(kernels: Sequence[Kernel]) -> list[Native]:
    processor = this_processor()
    new = [kernel for kernel in dict.fromkeys(kernels) if (processor, kernel) not in _KERNELS]
    if new:
        tilings = [choose_tiling(kernel, processor.vectors) for kernel in new]
        text = "\n".join(
            f"define void @k{number}(ptr %table, i64 %step, i64 %begin, i64 %end) nounwind {{\n{body}\n}}"
            for number, body in enumerate(map(function_body, new, tilings))
        )
        addresses = load(text, (f"k{number}" for number in range(len(new))))
        _KERNELS.update(zip(((processor, kernel) for kernel in new), map(Native, addresses, tilings), strict=True))
    return [_KERNELS[processor, kernel] for kernel in kernels]


def load(text: str, names: Iterable[str]) -> list[int]:
    """The addresses of these functions of a module."""
    llvm, processor = _llvm(), this_processor()
    target = llvm.Target.from_triple(processor.triple)
    relocation = "static" if processor.triple.startswith("x86") else "default"
    options = {"cpu": processor.name, "features": processor.features, "opt": 2, "reloc": relocation, "jit": True}
    machine = target.create_target_machine(**options)

    def module(text: str) -> Any:
        parsed = llvm.parse_assembly(text)
        parsed.triple, parsed.data_layout = processor.triple, str(machine.target_data)
        parsed.verify()
        return parsed

    description = repr((llvm.llvm_version_info, processor.triple, options, text))
    code = cached(description, lambda: machine.emit_object(module(text)))
    engine = llvm.create_mcjit_compiler(module(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _LOADED.append(engine)
    return [engine.get_function_address(name) for name in names]
