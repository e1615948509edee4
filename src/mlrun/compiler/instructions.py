"""Writes LLVM's text: loops, and the instructions for each op on one number or on a vector of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# For floats, signed whole numbers, and unsigned ones or booleans.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "rint": "rint", "fma": "fmuladd"}
_INTRINSICS |= {f"c_{name}": name for name in ("sin", "cos", "pow")}


class Register(NamedTuple):
    name: str  # or a literal
    dtype: str
    lanes: int = 0  # 0 for one number

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def kind(self) -> int:
        return {"f": 0, "i": 1}.get(self.dtype[0], 2)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(dtype: str, lanes: int = 0) -> str:
    single = {"float32": "float", "float64": "double", "bool": "i1", "ptr": "ptr"}.get(dtype) or f"i{_bits(dtype)}"
    return f"<{lanes} x {single}>" if lanes else single


def literal(number: object, dtype: str) -> Register:
    if dtype.startswith("float"):  # LLVM spells both widths as the bits of a double
        return Register(f"0x{np.array(number, dtype).astype('float64').view('uint64'):016X}", dtype)
    return Register(str(int(np.array(number, dtype))), dtype)


def vector(numbers: Sequence[int], dtype: str) -> Register:
    return Register(f"<{', '.join(f'{type_of(dtype)} {int(each)}' for each in numbers)}>", dtype, len(numbers))


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("floatuin"))


def _mangled(dtype: str, lanes: int) -> str:
    return f"{f'v{lanes}' if lanes else ''}{'f' if dtype[0] == 'f' else 'i'}{_bits(dtype)}"


class Function:
    """The body of one function. LLVM declares the intrinsics that it finds called."""

    def __init__(self) -> None:
        self.lines, self._block = ["entry:"], "entry"

    def emit(self, text: str, dtype: str, lanes: int = 0) -> Register:
        name = f"%r{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Register(name, dtype, lanes)

    def loop(
        self,
        start: str,
        stop: str,
        body: Callable[[Register, list[Register]], list[Register]],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """Runs `body(counter, carried)` at least once. It returns what is carried into the next pass, or out."""
        before, head = self._block, f"loop{len(self.lines)}"
        self.lines.append(f"br label %{head}")
        self._begin(head)
        first, initial = len(self.lines), [Register(start, "int64"), *carried]
        counter, *current = (self.emit(f"phi {each.type} [{each.name}, %{before}]", *each[1:]) for each in initial)
        results = body(counter, current)
        following = self.emit(f"add nsw {counter}, 1", "int64")
        for place, each in enumerate([following, *results], first):
            self.lines[place] += f", [{each.name}, %{self._block}]"
        self.lines.append(f"br {self.emit(f'icmp slt {following}, {stop}', 'bool')}, label %{head}, label %{head}.end")
        self._begin(f"{head}.end")
        return results

    def branch(self, condition: Register, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        name = f"if{len(self.lines)}"
        self.lines.append(f"br {condition}, label %{name}.then, label %{name}.else")
        for part, body in (("then", then), ("else", otherwise)):
            self._begin(f"{name}.{part}")
            body()
            self.lines.append(f"br label %{name}.end")
        self._begin(f"{name}.end")

    def widened(self, x: Register, lanes: int) -> Register:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Register(f"splat ({x})", x.dtype, lanes)
        first = self.emit(f"insertelement {type_of(x.dtype, lanes)} poison, {x}, i32 0", x.dtype, lanes)
        return self.shuffled(first, [0] * lanes)

    def shuffled(self, x: Register, lanes: Sequence[int]) -> Register:
        return self.emit(f"shufflevector {x}, {x.type} poison, {vector(lanes, 'int32')}", x.dtype, len(lanes))

    def apply(self, op: str, *args: Register, dtype: str | None = None) -> Register:
        lanes = max(each.lanes for each in args)
        x, *rest = args = tuple(self.widened(each, lanes) for each in args)
        dtype = dtype or ("bool" if op in ("equal", "less", "less_equal") else args[-1].dtype)
        if op == "cast":
            return self._cast(x, dtype)
        if op == "maximum":  # NaN if either is
            return self.apply("where", self._larger(x, rest[0]), x, rest[0])
        if op == "abs" and x.kind:
            return self.apply("where", self.apply("less", x, literal(0, dtype)), self.apply("neg", x), x)
        if op in _BINARY:
            text = f"{_BINARY['or' if (op, x.dtype) == ('add', 'bool') else op][x.kind]} {x}, {rest[0].name}"
        elif op in _INTRINSICS:
            text = f"call {x.type} @llvm.{_INTRINSICS[op]}.{_mangled(dtype, lanes)}({', '.join(map(str, args))})"
        else:
            text = {
                "neg": f"sub {x.type} zeroinitializer, {x.name}" if x.kind else f"fneg {x}",
                "not": f"icmp eq {x}, zeroinitializer",
                "bits": f"bitcast {x} to {type_of(dtype, lanes)}",
                "where": f"select {', '.join(map(str, args))}",
            }[op]
        return self.emit(text, dtype, lanes)

    def moved(self, pointer: Register, dtype: str, elements: Register) -> Register:
        stored = type_of("uint8" if dtype == "bool" else dtype)
        return self.emit(f"getelementptr {stored}, {pointer}, {elements}", "ptr", elements.lanes)

    def load(self, pointer: Register, dtype: str, mask: Sequence[bool]) -> Register:
        """With a mask, a vector: of elements side by side, or from a vector of pointers. Masked lanes are 0."""
        if dtype == "bool":
            return self._cast(self.load(pointer, "uint8", mask), dtype)
        lanes, type = len(mask), type_of(dtype, len(mask))
        if all(mask) and not pointer.lanes:
            return self.emit(f"load {type}, {pointer}, align 1", dtype, lanes)
        name = f"gather.{_mangled(dtype, lanes)}.v{lanes}p0" if pointer.lanes else f"load.{_mangled(dtype, lanes)}.p0"
        arguments = f"{pointer}, i32 1, {vector(mask, 'bool')}, {type} zeroinitializer"
        return self.emit(f"call {type} @llvm.masked.{name}({arguments})", dtype, lanes)

    def store(self, pointer: Register, x: Register, mask: Sequence[bool]) -> None:
        lanes = len(mask)
        x = self.widened(self._cast(x, "uint8") if x.dtype == "bool" else x, lanes)
        if all(mask) and not pointer.lanes:
            self.lines.append(f"store {x}, {pointer}, align 1")
            return
        mangled = _mangled(x.dtype, lanes)
        name = f"scatter.{mangled}.v{lanes}p0" if pointer.lanes else f"store.{mangled}.p0"
        self.lines.append(f"call void @llvm.masked.{name}({x}, {pointer}, i32 1, {vector(mask, 'bool')})")

    def _larger(self, x: Register, y: Register) -> Register:
        larger = self.apply("less", y, x)
        return larger if x.kind else self.apply("or", larger, self.emit(f"fcmp uno {x}, {x.name}", "bool", x.lanes))

    def _cast(self, x: Register, dtype: str) -> Register:
        if dtype == "bool":
            return self.emit(f"{'icmp ne' if x.kind else 'fcmp une'} {x}, zeroinitializer", dtype, x.lanes)
        result, growth = Register(x.name, dtype, x.lanes), _bits(dtype) - _bits(x.dtype)
        if not x.kind and result.kind:  # frozen, since LLVM may assume that the number fits
            whole = self.emit(f"fptosi {x} to {type_of('int64', x.lanes)}", "int64", x.lanes)
            return self._cast(self.emit(f"freeze {whole}", "int64", x.lanes), dtype)
        if x.kind and not result.kind:
            name = ("sitofp", "uitofp")[x.kind - 1]
        elif growth:
            name = ("fpext", "sext", "zext")[x.kind] if growth > 0 else "trunc" if x.kind else "fptrunc"
        else:
            return result
        return self.emit(f"{name} {x} to {result.type}", dtype, x.lanes)

    def _begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block
