"""The kernel IR as Triton source. Users' names reach it only as sanitised identifiers."""

from __future__ import annotations

import builtins
import itertools
import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dnnc.ir import dtypes, expr
from dnnc.ir.dtypes import BOOL, F32, S32, DType
from dnnc.lowering import kernel as ir
from dnnc.lowering.kernel import Address, Axes, Lanes, Literal, Operand, Value, joint_axes
from dnnc.lowering.names import unnumbered
from dnnc.lowering.target import Target
from dnnc.triton_kernels import HELPERS

_RESERVED = {
    "tl",
    "gl",
    "triton",
    "gluon",
    "libdevice",
    "TILE",
    "THREADS",
    "REGISTERS",
    *keyword.kwlist,
    *HELPERS,
    "float",
    "range",
}

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "remainder": "%"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and": "&", "or": "|", "shift_left": "<<", "shift_right": ">>"},
}
_CALLS = {
    **{op: f"tl.{op}" for op in ("abs", "exp", "log", "sqrt", "sqrt_rn", "div_rn", "fma", "floor", "ceil", "erf")},
    **{op: f"libdevice.{op}" for op in ("expm1", "pow", "tanh", "sin", "cos")},
    **{helper: helper for helper in HELPERS},
    **{"round": "libdevice.rint", "min": "minimum", "max": "maximum", "signed_quotient": "floor_divide"},
}
_TYPES = {
    **{"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"},
    **{"f8_e4m3": "float8e4nv", "f8_e5m2": "float8e5", "s64": "int64", "s32": "int32"},
    **{"s8": "int8", "u8": "uint8", "s4": "int8", "u4": "uint8", "bool": "int1"},
}
_GLUON_HEAD = """

TILE = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [{warps}, 1], [1, 0]))
THREADS, REGISTERS = gl.constexpr(gl.SliceLayout(1, TILE)), gl.constexpr(gl.SliceLayout(0, TILE))


@gluon.jit"""
_F8_FORMATS = {dtypes.F8_E4M3: (3, 448.0), dtypes.F8_E5M2: (2, 57344.0)}


def triton_type(dtype: DType, target: Target) -> str:
    """The name in `triton.language`. Without hardware for 8-bit floats, they are bytes."""
    return "uint8" if dtype in _F8_FORMATS and not target.has_fp8 else _TYPES[dtype.name]


def print_kernel(kernel: ir.Kernel, target: Target) -> tuple[str, str]:
    """The function's name, and a module that defines it."""
    printer = _Printer(kernel, target)
    name = printer.fresh(kernel.name)
    parameters = [printer.name(buffer, f"{buffer.name}_ptr") for buffer in kernel.buffers]
    parameters += [printer.name(size, size.name) for size in kernel.sizes.values()]
    body = "\n".join(printer.block(kernel.body))
    words = set(re.findall(r"\w+", body))
    imports = ["import triton"] * (not kernel.layout) + ["import triton.language as tl"]
    if kernel.layout:
        imports += ["from triton.experimental import gluon", "from triton.experimental.gluon import language as gl"]
    imports += ["from triton.language.extra import libdevice"] * ("libdevice" in words)
    for module, used in itertools.groupby((helper for helper in HELPERS if helper in words), HELPERS.get):
        imports.append(f"from {module} import {', '.join(used)}")
    head = _GLUON_HEAD.format(warps=kernel.warps) if kernel.layout else "\n\n\n@triton.jit"
    return name, "\n".join(imports) + f"{head}\ndef {name}({', '.join(parameters)}):\n{body}\n"


class _Printer:
    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.names: dict[object, str] = {}
        self.taken = set(_RESERVED)
        self.counts: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", unnumbered(wanted)).strip("_")[:64]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name = f"{stem}_" if hasattr(builtins, stem) else stem
        while name in self.taken:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name

    def name(self, thing: object, wanted: str) -> str:
        if thing not in self.names:
            self.names[thing] = self.fresh(wanted)
        return self.names[thing]

    def type(self, dtype: DType) -> str:
        return f"tl.{triton_type(dtype, self.target)}"

    def new_tile(self, function: str, arguments: str, axes: Axes) -> str:
        """Gluon wants to be told its layout."""
        if not (self.kernel.layout and axes):
            return f"{'gl' if self.kernel.layout else 'tl'}.{function}({arguments})"
        layout = "TILE" if axes[1:] else "THREADS" if axes[0] == self.kernel.layout.threads else "REGISTERS"
        return f"gl.{function}({arguments}, {layout})"

    def as_index(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.kernel.wide else text

    def text(self, operand: Operand, axes: Axes | None = None) -> str:
        """The operand, with the unit dims that it needs to broadcast against `axes`."""
        if isinstance(operand, Literal):
            return operand.text if operand.text[-1].isdigit() else f'float("{operand.text}")'
        if isinstance(operand, Lanes):
            text = self.as_index(self.new_tile("arange", f"0, {operand.axes[0].size}", operand.axes))
        else:
            text = self.name(operand, operand.name)
        if axes is None or operand.axes in ((), axes):
            return text
        return f"{text}[{', '.join(':' if axis in operand.axes else 'None' for axis in axes)}]"

    def typed(self, operand: Operand, axes: Axes | None = None) -> str:
        """As `text`, for places where Python's own number would get the wrong type."""
        return self.filled(operand, ()) if isinstance(operand, Literal) else self.text(operand, axes)

    def filled(self, operand: Operand, axes: Axes) -> str:
        """The operand as a whole tile over `axes`."""
        shape = [axis.size for axis in axes]
        if isinstance(operand, Literal):
            if operand.text == "-0.0":  # tl.full makes every zero positive
                return f"({self.filled(Literal.of(0, operand.dtype), axes)} * -1.0)"
            is_wide_index = operand.dtype is S32 and not -(2**31) <= int(operand.text) < 2**31
            dtype = "tl.int64" if is_wide_index else self.type(operand.dtype)
            return self.new_tile("full", f"{shape}, {self.text(operand)}, {dtype}", axes)
        if self.kernel.layout and axes and not operand.axes:
            return self.new_tile("full", f"{shape}, {self.text(operand)}, {self.text(operand)}.dtype", axes)
        return self.text(operand) if operand.axes == axes else f"tl.broadcast_to({self.text(operand, axes)}, {shape})"

    def factor(self, operand: Operand, axes: Axes) -> str:
        own = ir.in_order(axes)
        return self.filled(operand, own) if own == axes else f"tl.trans({self.filled(operand, own)})"

    def block(self, body: Iterable[ir.Op]) -> Iterator[str]:
        for op in body:
            yield from (f"    {line}" for line in self.statement(op))

    def statement(self, op: ir.Op) -> Iterator[str]:
        match op:
            case ir.Apply(op="same", operands=(operand,)):
                self.names[op.result] = self.typed(operand)
            case ir.Load():
                yield self.load(op)
            case ir.Call():
                call = f"{op.helper}({', '.join(map(self.argument, op.arguments))})"
                yield f"{', '.join(map(self.text, op.results))} = {call}" if op.results else call
            case ir.Store():
                yield self.store(op)
            case ir.Meet(counter=None):
                yield "tl.debug_barrier()"
            case ir.Meet(counter=Address() as counter_address):
                yield f"meet({self.pointer(counter_address, ())}, {self.text(op.arrivals)})"
            case ir.Loop():
                yield from self.assign(op.carried, op.initial)
                counter = self.text(op.counter)
                count = self.text(op.count)
                passes = f"tl.range({count}, num_stages={op.stages})" if op.stages else f"range({count})"
                yield f"for {counter} in {passes}:"
                self.names[op.counter] = self.as_index(counter)
                yield from self.block(op.body)
                yield from (f"    {line}" for line in self.assign(op.carried, op.following))
            case ir.Branch():
                yield f"if {self.text(op.condition)}:"
                yield from self.block(op.body)
                yield "else:"
                yield from self.block(op.otherwise)
            case ir.Formula() | ir.Apply() | ir.BlockId() | ir.Collapse() | ir.Contract() | ir.Gather() | ir.Relabel():
                value = self.expression(op)
                yield f"{self.text(op.result)} = {value}"

    def argument(self, argument: ir.Argument) -> str:
        if isinstance(argument, Address):
            return self.pointer(argument, joint_axes(argument.operands))
        if isinstance(argument, tuple):
            return f"({''.join(f'{self.argument(part)}, ' for part in argument).rstrip()})"
        if isinstance(argument, DType):
            return self.type(argument)
        return self.typed(argument) if isinstance(argument, Operand) else repr(argument)

    def assign(self, targets: Sequence[Value], values: Sequence[Operand]) -> Iterator[str]:
        if targets:
            filled = (self.filled(value, target.axes) for target, value in zip(targets, values, strict=True))
            yield f"{', '.join(map(self.text, targets))} = {', '.join(filled)}"

    def expression(self, op: ir.Definition) -> str:
        axes = op.result.axes
        match op:
            case ir.Formula():
                return self.formula(op)
            case ir.Apply():
                return self.apply(op)
            case ir.BlockId():
                return self.as_index(
                    f"take_ticket({self.pointer(op.counter, ())})" if op.counter else "tl.program_id(0)"
                )
            case ir.Collapse():
                whole = joint_axes([op.operand, Lanes((op.axis,), S32)])
                arguments = f"{self.filled(op.operand, whole)}, {whole.index(op.axis)}"
                combine = {"mul": "multiply", "max": "maximum", "min": "minimum"}.get(op.monoid)
                return f"tl.reduce({arguments}, {combine})" if combine else f"tl.sum({arguments})"
            case ir.Contract():
                rows, depth, columns = op.axes
                left, right = (op.left, op.right) if axes == (rows, columns) else (op.right, op.left)
                arguments = f"{self.factor(left, (axes[0], depth))}, {self.factor(right, (depth, axes[1]))}"
                options = "" if op.result.dtype is F32 else f", out_dtype={self.type(op.result.dtype)}"
                if left.dtype.bits >= 32:
                    options += f', input_precision="{"tf32" if op.precision == "tf32" else "ieee"}"'
                return f"tl.dot({arguments}, {self.filled(op.total, axes)}{options})"
            case ir.Gather():
                if len(axes) == 1:
                    return f"tl.gather({self.text(op.operand)}, {self.text(op.positions)}, 0)"
                places = f"tl.reshape({self.text(op.positions)}, [{math.prod(axis.size for axis in axes)}])"
                return f"tl.reshape(tl.gather({self.text(op.operand)}, {places}, 0), {[axis.size for axis in axes]})"
            case ir.Relabel():
                return self.text(op.operand)

    def formula(self, op: ir.Formula) -> str:
        def side(value: expr.Size) -> str:
            terms = expr.sorted_terms(value)
            return expr.format_sum((k, [self.text(op.atoms[a], op.result.axes) for a in atoms]) for atoms, k in terms)

        if op.result.dtype is not BOOL:
            return side(op.expression)
        if isinstance(op.expression, int):
            return f"{self.typed(Literal.of(op.expression, S32))} >= 0"
        # Triton vectorises under `index < bound` and `index >= bound`, but not under their mirror images.
        terms = (expr.term(k, atoms) for atoms, k in expr.terms(op.expression).items())
        per_lane = {a for a, operand in op.atoms.items() if operand.axes and operand.axes[-1] == op.result.axes[-1]}
        moving = expr.total(t for t in terms if any(per_lane.intersection(atoms) for atoms in expr.terms(t)))
        moving = moving or op.expression - expr.constant_term(op.expression)
        if expr.sorted_terms(moving)[0][1] < 0:
            return f"{side(-moving)} < {side(op.expression - moving + 1)}"
        return f"{side(moving)} >= {side(moving - op.expression)}"

    def apply(self, op: ir.Apply) -> str:
        axes, operands = op.result.axes, op.operands
        if op.op == "spread":
            return self.filled(operands[0], axes)
        typed = [self.typed(operand, axes) for operand in operands]
        # Beside a tile of its own type, a bare number takes that type.
        is_anchored = any(not isinstance(operand, Literal) for operand in operands[op.op == "select" :])
        is_bare = [is_anchored and isinstance(x, Literal) and x.text != "-0.0" for x in operands]
        loose = [self.text(x) if bare else text for x, bare, text in zip(operands, is_bare, typed, strict=True)]
        if op.op in _INFIX:
            return f"{loose[0]} {_INFIX[op.op]} {loose[1]}"
        if op.op == "select":
            return f"tl.where({', '.join(loose)})"
        if op.op == "signed_remainder":
            return f"{loose[0]} - floor_divide({', '.join(loose)}) * {loose[1]}"
        if op.op == "as_index":
            return f"tl.cast({typed[0]}, tl.int{64 if self.kernel.wide else 32})"
        if op.op == "cast":
            return self.cast(typed[0], operands[0].dtype, op.result.dtype)
        if op.op in ("round_to_byte", "round_to_integer"):
            limits = f"{self.text(operands[1])}, {self.text(operands[2])}"
            return (
                f"{op.op}({typed[0]}, {limits}{'' if op.op == 'round_to_byte' else f', {self.type(op.result.dtype)}'})"
            )
        takes_numbers = op.op in ("min", "max", "fast_pow", "fma") and op.result.dtype in (F32, S32)
        arguments = (x if takes_numbers and _is_ordinary(x) else text for x, text in zip(loose, typed, strict=True))
        return f"{_CALLS[op.op]}({', '.join(arguments)})"

    def cast(self, text: str, source: DType, dtype: DType) -> str:
        if not self.target.has_fp8 and source in _F8_FORMATS:
            return f"decode_f8({text}, {_F8_FORMATS[source][0]})"
        if not self.target.has_fp8 and dtype in _F8_FORMATS:
            return f"encode_f8({text}, {_F8_FORMATS[dtype][0]}, {_F8_FORMATS[dtype][1]})"
        return f"tl.cast({text}, {self.type(dtype)})"

    def pointer(self, address: Address, axes: Axes) -> str:
        parts = [self.names[address.buffer]]
        if address.offset is not None:
            parts.append(self.text(address.offset, axes))
        if (masked := joint_axes(address.operands)) != (address.offset.axes if address.offset else ()):
            shape = [axis.size if axis in masked else 1 for axis in axes]
            parts.append(self.new_tile("zeros", f"{shape}, tl.int32", axes))
        text = " + ".join(parts)
        shift = address.displacement
        return f"{text} {'-' if shift < 0 else '+'} {abs(shift)}" if shift else text

    def access(self, address: Address, width: int, eviction: str) -> tuple[str, str]:
        """The pointer and the keyword arguments, for `width` neighbours in a last axis."""
        axes = joint_axes(address.operands)
        vector = Lanes((ir.Axis(1 << 30, width),), S32)
        axes += vector.axes if width > 1 else ()
        pointer = self.pointer(address, axes) + (f" + {self.text(vector, axes)}" if width > 1 else "")
        options = f", mask={self.text(address.mask, axes)}" if address.mask else ""
        return pointer, options + (f', eviction_policy="{eviction}"' if eviction else "")

    def load(self, op: ir.Load) -> str:
        pointer, options = self.access(op.address, len(op.results), op.eviction)
        if op.address.mask and not self.kernel.zero_filled.isdisjoint(op.results):
            options += ", other=0.0" if op.results[0].dtype.is_float else ", other=0"
        text = f"receive({pointer}{options or ', True'})" if op.waits else f"tl.load({pointer}{options})"
        return f"{', '.join(map(self.text, op.results))} = {f'unstack({text})' if len(op.results) > 1 else text}"

    def store(self, op: ir.Store) -> str:
        pointer, options = self.access(op.address, len(op.values), "" if op.joining else op.eviction)
        axes = joint_axes(op.address.operands)
        value = self.typed(op.values[0], axes)
        if len(op.values) > 1:
            value = f"stack(({', '.join(self.filled(part, axes) for part in op.values)}))"
        if op.joining:
            return f'tl.atomic_{op.joining}({pointer}, {self.filled(op.values[0], axes)}{options}, sem="relaxed")'
        return f"{'publish' if op.publishes else 'tl.store'}({pointer}, {value}{options})"


def _is_ordinary(text: str) -> bool:
    """Whether Triton gives this a 32-bit type. It makes a number outside f32's normal range an f64."""
    return not re.search(r"e[-+](3[89]|[4-9]\d|\d{3})$", text)
