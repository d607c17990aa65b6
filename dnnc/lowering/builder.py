"""Builds a kernel. Equal operations are emitted once, outside every loop that they do not depend on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from dnnc.ir import expr
from dnnc.ir.dtypes import BOOL, F32, S32, DType
from dnnc.ir.expr import Atom, Digit, Index, Shape, Size, Symbol
from dnnc.lowering import kernel as ir
from dnnc.lowering.kernel import Address, Axes, Axis, Literal, Op, Operand, Value, in_order, joint_axes
from dnnc.lowering.target import Buckets, Buffer
from dnnc.lowering.vectorize import vectorize

_NARROW_LIMIT = 2**31 - 2**20


class Builder:
    """Indices are expressions over variables that stand for tiles.

    A variable may have lanes that are out of its range. Any access whose index mentions it is masked there.
    """

    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets
        self.eviction = ""
        """The cache hint for the accesses that come next."""
        self.scope = 0
        """Tells the current loop or branch from all others."""
        self._scopes: list[list[Op]] = [[]]
        self._emitted: dict[Hashable, Value] = {}
        self._atoms: dict[Atom, Operand] = {}
        self._variables: dict[Hashable, Size] = {}
        self._validity: dict[Index, tuple[Size, ...]] = {}
        self._definitions: dict[Index, Size] = {}
        self._aliases: dict[Index, Size] = {}
        self._buffers: dict[Buffer, None] = {}
        self._loaded_from: dict[Value, Address] = {}
        self._zero_filled: set[Value] = set()
        self._serial = count()
        self._wide = False

    def finish(self, name: str, blocks: Size, warps: int, layout: ir.ThreadLayout | None = None) -> ir.Kernel:
        sizes = {a: value for a, value in self._atoms.items() if isinstance(a, Symbol) and isinstance(value, Value)}
        body = self._scopes[0] if layout else vectorize(self._scopes[0])
        return ir.Kernel(name, tuple(self._buffers), sizes, body, blocks, warps, self._wide, self._zero_filled, layout)

    # Variables

    def tile_axis(self, size: int, tier: int = 0) -> Axis:
        """A new axis. In a tile it comes after those of lower tiers, and after the earlier ones of its own."""
        return Axis(next(self._serial) + (tier << 20), size)

    def axis(self, size: int, tier: int = 0) -> Axis | None:
        """None where one lane needs no axis."""
        return self.tile_axis(size, tier) if size > 1 else None

    def lanes(self, axis: Axis | None) -> Size:
        if axis is None:
            return 0
        variable = Index(f"lane{axis.position}", axis.size)
        self._atoms[variable] = ir.Lanes((axis,), S32)
        return expr.of(variable)

    def block_id(self, blocks: Size, counter: Address | None = None) -> Size:
        result = Value("ticket" if counter else "block", S32)
        self._scopes[0].append(ir.BlockId(result, counter))
        return self.bind(result, blocks)

    def bind(self, value: Value, extent: Size) -> Size:
        """A variable for a value that is known to lie in `range(extent)`."""
        variable = Index(f"{value.name}{next(self._serial)}", extent)
        self._atoms[variable] = value
        return expr.of(variable)

    def variable(self, name: str, value: Size, extent: Size, valid: Shape | None = None, inline: bool = False) -> Size:
        """Names `value` as an index into `range(extent)`.

        `valid` gives conditions that imply the range, to use in its place. An `inline` variable is spelt out in
        addresses, where its terms cancel.
        """
        if valid is None and isinstance(value, int) and not expr.range_conditions([value], [extent]):
            return value
        if (key := (value, extent, valid)) in self._variables:
            return self._variables[key]
        variable = Index(f"{name}{next(self._serial)}", extent)
        self._atoms[variable] = self.index(value, name)
        own = expr.Expr({(variable,): 1})
        sides = [(value, own), (extent - 1 - value, extent - 1 - own)]
        tests = [test for side, test in sides if not expr.is_nonnegative(side)] if valid is None else valid
        self._validity[variable] = (*self.validity(value), *tests)
        self._definitions[variable] = value
        if inline:
            self._aliases[variable] = value
        self._variables[key] = own
        return own

    def validity(self, *index: Size) -> tuple[Size, ...]:
        """The conditions under which the variables in `index` are in range."""
        used = sorted(expr.indices(*index), key=str)
        return tuple(dict.fromkeys(test for variable in used for test in self._validity.get(variable, ())))

    def axes(self, *index: Size) -> Axes:
        """Those of the tile that `index` runs over."""
        return joint_axes(self._atoms[variable] for variable in expr.indices(*index))

    def valid(self, *index: Size) -> Operand | None:
        return self.mask(self.validity(*index))

    def index(self, value: Size, name: str = "index") -> Operand:
        if isinstance(value, int):
            self._wide |= abs(value) > _NARROW_LIMIT
            return Literal.of(value, S32)
        if atom := expr.only_atom(value):
            return self._atom(atom)
        for end in (expr.bound(value, upper=True), expr.bound(value, upper=False)):
            self._wide |= end is not None and abs(self.buckets.most(end)) > _NARROW_LIMIT
        return self._formula(value, name, S32)

    def mask(self, conditions: Iterable[Size]) -> Operand | None:
        """True where none of the conditions is negative; None if there are none."""
        result: Operand | None = None
        for condition in dict.fromkeys(conditions):
            test = self._formula(condition, "inside", BOOL)
            result = test if result is None else self.apply("and", result, test, name="inside")
        return result

    # Computation

    def apply(self, op: str, *operands: Operand, dtype: DType | None = None, name: str = "") -> Operand:
        dtype = dtype or operands[-1].dtype
        return self._emit((op, operands, dtype), name or op, dtype, operands, lambda r: ir.Apply(r, op, operands))

    def select(self, mask: Operand | None, value: Operand, otherwise: float, name: str = "") -> Operand:
        fill = Literal.of(otherwise, value.dtype)
        return value if mask is None else self.apply("select", mask, value, fill, name=name or "masked")

    def collapse(self, monoid: str, operand: Operand, axis: Axis, name: str) -> Operand:
        axes = tuple(other for other in operand.axes if other != axis)
        key = (monoid, operand, axis)
        return self._emit(key, name, operand.dtype, [operand], lambda r: ir.Collapse(r, *key), axes)

    def contract(
        self, left: Operand, right: Operand, total: Operand, axes: tuple[Axis, Axis, Axis], precision: str
    ) -> Operand:
        key, kept = (left, right, total, axes, precision), in_order(axes[::2])
        return self._emit(key, "product", total.dtype, key[:3], lambda r: ir.Contract(r, *key), kept)

    def gather(self, operand: Operand, axis: Axis, position: Size) -> Operand:
        """Picks from a tile that runs along `axis` alone."""
        if not operand.axes:
            return operand
        key = (operand, self.index(position, "place"))
        return self._emit((*key, axis), "gathered", operand.dtype, key, lambda r: ir.Gather(r, *key), key[1].axes)

    def relabel(self, operand: Value, renamed: Axes) -> Operand:
        return self._emit(
            (operand, renamed), operand.name, operand.dtype, [operand], lambda r: ir.Relabel(r, operand), renamed
        )

    def spread(self, operand: Operand, axes: Axes) -> Operand:
        """Broadcasts it to a whole tile."""
        if operand.axes == axes:
            return operand
        key, name = ("spread", (operand,)), getattr(operand, "name", "constant")
        return self._emit((key, axes), name, operand.dtype, [operand], lambda r: ir.Apply(r, *key), axes)

    def call(self, helper: str, *arguments: ir.Argument, like: Sequence[Value] = ()) -> tuple[Value, ...]:
        """Stays where it is made. `like` gives the names, dtypes and axes of its results."""
        results = tuple(replace(value, depth=len(self._scopes) - 1) for value in like)
        self._scopes[-1].append(ir.Call(results, helper, arguments))
        return results

    # Memory

    def address(self, buffer: Buffer, index: Shape, conditions: Iterable[Size] = ()) -> Address:
        """An element of a buffer, masked wherever the index may be outside of it."""
        self._buffers[buffer] = None
        self._wide |= self.buckets.most(buffer.span) > _NARROW_LIMIT
        index = tuple(0 if stride == 0 else i for i, stride in zip(index, buffer.strides, strict=True))
        tests = tuple(dict.fromkeys([*self.validity(*index), *conditions, *expr.range_conditions(index, buffer.shape)]))
        position = expr.substitute(buffer.offset(index), self._aliases)
        displacement = expr.constant_term(position)
        varying = position - displacement
        offset = None if varying == 0 else self.index(varying, "at")
        return Address(buffer, offset, displacement, expr.content(varying), self.mask(tests), tests)

    def load(self, address: Address) -> Operand:
        buffer, eviction = address.buffer, self.eviction
        result = self._emit(
            address, buffer.name, buffer.dtype, address.operands, lambda r: ir.Load((r,), address, eviction)
        )
        self._loaded_from[result] = address
        return result

    def is_loaded(self, value: Operand) -> bool:
        return value in self._loaded_from

    def load_as_zero(self, value: Operand, conditions: Iterable[Size]) -> bool:
        """If `value` is a load that is masked where these fail, makes it 0 there. That costs no instruction."""
        if not isinstance(value, Value) or value not in self._loaded_from:
            return False
        self._zero_filled.add(value)
        return set(conditions) <= set(self._loaded_from[value].conditions)

    def meet(self, counter: Address | None, arrivals: Size) -> None:
        self._scopes[-1].append(ir.Meet(counter, self.index(arrivals if counter else 0, "arrivals")))

    def store(self, address: Address, value: Operand, joining: str = "") -> None:
        self._scopes[-1].append(ir.Store((value,), address, self.eviction, joining=joining))

    def publish(self, address: Address, values: Sequence[Operand]) -> None:
        self._scopes[-1].append(ir.Store(tuple(values), address, publishes=True))

    def receive(self, address: Address, width: int) -> tuple[Value, ...]:
        axes, depth = joint_axes(address.operands), len(self._scopes) - 1
        results = tuple(Value("received", F32, axes, depth) for _ in range(width))
        self._scopes[-1].append(ir.Load(results, address, waits=True))
        return results

    # Control

    @contextmanager
    def loop(
        self,
        count: Size,
        initial: Sequence[Operand] = (),
        carried: Sequence[Value] = (),
        stages: int = 0,
        is_rolled: bool = False,
        most: Size | None = None,
    ) -> Iterator[tuple[Size, ir.Loop]]:
        """Gives the counter, and the loop, whose `following` the body sets. `carried` gives names, dtypes and axes.

        A count that differs from block to block needs its `most`.
        """
        depth = len(self._scopes)
        inside = tuple(replace(value, depth=depth) for value in carried)
        passes = self.index(count, "steps")
        passes = self.apply("opaque", passes, name="steps") if is_rolled else passes
        loop = ir.Loop(Value("step", S32, (), depth), passes, inside, tuple(initial), stages)
        # A counter below 1 is just 0, so the body would move ahead of a loop that some blocks must skip.
        extent = count if most is None else 2 if most == 1 != count else most
        with self._inside(loop.body):
            yield self.bind(loop.counter, extent), loop
        self._scopes[-1].append(loop)

    def results(self, loop: ir.Loop) -> tuple[Operand, ...]:
        """What a finished loop carried."""
        return tuple(self._pin(value) for value in loop.carried)

    def branch(self, condition: Size, build: Callable[[bool], None]) -> None:
        """Builds both sides of the test `condition >= 0`."""
        branch = ir.Branch(self._formula(condition, "is_whole", BOOL))
        for taken, body in ((True, branch.body), (False, branch.otherwise)):
            with self._inside(body):
                build(taken)
        self._scopes[-1].append(branch)

    def local(self, value: Size, extent: Size, name: str = "") -> Size:
        """A variable equal to `value`, such that what depends on it stays in the current branch."""
        return self.bind(self._pin(self.index(value), name), extent)

    @contextmanager
    def _inside(self, body: list[Op]) -> Iterator[None]:
        outer, self.scope = self.scope, id(body)
        self._scopes.append(body)
        yield
        self._scopes.pop()
        self.scope = outer

    def _pin(self, operand: Operand, name: str = "") -> Value:
        result = Value(name or getattr(operand, "name", "index"), operand.dtype, operand.axes, len(self._scopes) - 1)
        self._scopes[-1].append(ir.Apply(result, "spread" if name else "same", (operand,)))
        return result

    def _emit(
        self,
        key: Hashable,
        name: str,
        dtype: DType,
        operands: Sequence[Operand],
        make: Callable[[Value], Op],
        axes: Axes | None = None,
    ) -> Value:
        if key not in self._emitted:
            depth = max((operand.depth for operand in operands), default=0)
            self._emitted[key] = result = Value(name, dtype, joint_axes(operands) if axes is None else axes, depth)
            self._scopes[depth].append(make(result))
        return self._emitted[key]

    def _formula(self, value: Size, name: str, dtype: DType) -> Operand:
        atoms = {atom: self._atom(atom) for atoms, _ in expr.sorted_terms(value) for atom in atoms}
        return self._emit((value, dtype), name, dtype, list(atoms.values()), lambda r: ir.Formula(r, value, atoms))

    def _atom(self, atom: Atom) -> Operand:
        if isinstance(atom, Digit):
            return self._digit(atom)
        if isinstance(atom, Symbol) and atom not in self._atoms:
            self._atoms[atom] = Value(atom.name, S32)
            self._wide |= self.buckets.ceilings[atom] > _NARROW_LIMIT
        return self._atoms[atom]

    def _digit(self, digit: Digit) -> Operand:
        # Where a tile lies within one run of the digit, that is a scalar, and what it indexes is loaded once.
        if self.axes(digit.base):
            whole = expr.substitute(digit.base, self._definitions) // digit.divisor
            if not self.axes(whole):
                return self.index(whole if digit.modulus is None else whole % digit.modulus, "digit")
        value, prefix = self.index(digit.base), "" if expr.is_nonnegative(digit.base) else "signed_"
        if digit.divisor != 1:
            value = self.apply(f"{prefix}quotient", value, self.index(digit.divisor, "size"), name="digit")
        if digit.modulus is not None:
            value = self.apply(f"{prefix}remainder", value, self.index(digit.modulus, "size"), name="digit")
        return value
