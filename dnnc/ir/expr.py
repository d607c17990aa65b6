"""Integer expressions for sizes, indices and addresses: polynomials over names, with floor division.

Arithmetic keeps a normal form and gives a plain `int` whenever the result is constant, so `==` compares meaning
in all the common cases. Division uses the operands' ranges to disappear where it can.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NoReturn, TypeAlias

from dnnc.ir import limits


@dataclass(frozen=True)
class Symbol:
    """A size that is known only at the call. It is at least 1: an empty dim is always a constant."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Index:
    """A variable that runs over `range(extent)`."""

    name: str
    extent: Size

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Digit:
    """`base // divisor % modulus`, where a modulus of None leaves the quotient whole."""

    base: Size
    divisor: Size
    modulus: Size | None

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Sorting a sum's terms asks for it too, which would double the work for each level of nesting."""
        text = _grouped(self.base) + ("" if self.divisor == 1 else f" // {_grouped(self.divisor)}")
        return f"({text})" if self.modulus is None else f"({text} % {_grouped(self.modulus)})"


Atom: TypeAlias = Symbol | Index | Digit
Monomial: TypeAlias = tuple[Atom, ...]


class Unresolved(Exception):
    """A decision needs the values of these symbols. The compiler catches it, and tries again with them constant."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


class Expr:
    """A sum of monomials with integer coefficients that is not a constant."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __repr__(self) -> str:
        return format_sum((coefficient, list(map(str, atoms))) for atoms, coefficient in sorted_terms(self))

    def __int__(self) -> NoReturn:
        raise Unresolved(atom.name for atom in self.variables)

    def __add__(self, other: Size) -> Size:
        return total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _from_terms({atoms: k * other for atoms, k in self.terms.items()})
        limits.FORMULA_TERMS.check(len(self.terms) * len(other.terms))
        return total(term(j * k, a + b) for a, j in self.terms.items() for b, k in other.terms.items())

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: int) -> Size:
        return _mod(other, self)

    @cached_property
    def variables(self) -> frozenset[Symbol | Index]:
        return frozenset(variable for atoms in self.terms for atom in atoms for variable in _variables_of(atom))


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
Bindings: TypeAlias = Mapping[Symbol, Size] | Mapping[Index, Size] | Mapping[Symbol | Index, Size]


def of(atom: Atom) -> Size:
    return 0 if isinstance(atom, Index) and atom.extent == 1 else Expr({(atom,): 1})


def term(coefficient: int, atoms: Iterable[Atom]) -> Size:
    return _from_terms({tuple(sorted(atoms, key=str)): coefficient})


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def total(sizes: Iterable[Size]) -> Size:
    summed: dict[Monomial, int] = {}
    for size in sizes:
        for atoms, coefficient in terms(size).items():
            summed[atoms] = summed.get(atoms, 0) + coefficient
    return _from_terms(summed)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceildiv(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def constant_term(size: Size) -> int:
    return terms(size).get((), 0)


def content(size: Size) -> int:
    """The greatest number that divides every term; 0 for 0."""
    return math.gcd(*terms(size).values())


def only_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more."""
    match list(terms(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def indices(*sizes: Size) -> set[Index]:
    return {v for size in sizes if isinstance(size, Expr) for v in size.variables if isinstance(v, Index)}


def symbols(*sizes: Size) -> set[Symbol]:
    return {v for size in sizes if isinstance(size, Expr) for v in size.variables if isinstance(v, Symbol)}


def has_digits(*sizes: Size) -> bool:
    """Whether an index is divided anywhere in these."""
    return any(isinstance(a, Digit) and indices(a.base) for size in sizes for atoms in terms(size) for a in atoms)


def nesting(size: Size) -> int:
    """How deeply divisions lie inside each other."""
    digits = (atom for atoms in terms(size) for atom in atoms if isinstance(atom, Digit))
    return max((1 + nesting(digit.base) for digit in digits), default=0)


def within_limits(size: Size) -> Size:
    """For each step of a user's arithmetic on dims, since a few steps can make a formula of any length."""
    names, depth = _written_out(size)
    limits.FORMULA_NAMES.check(names)
    limits.FORMULA_DEGREE.check(max(map(len, terms(size)), default=0))
    limits.NESTING.check(depth)
    return size


def _written_out(size: Size) -> tuple[int, int]:
    """How many names it has, and how deep its divisions go."""
    atoms = [atom for atoms in terms(size) for atom in atoms]
    parts = [_written_out(n) for x in atoms if isinstance(x, Digit) for n in (x.base, x.divisor, x.modulus or 0)]
    names = sum(not isinstance(atom, Digit) for atom in atoms) + sum(names for names, _ in parts)
    return names, max((1 + depth for _, depth in parts), default=0)


def substitute(size: Size, bindings: Bindings) -> Size:
    if isinstance(size, int) or size.variables.isdisjoint(bindings):
        return size

    def replaced(atom: Atom) -> Size:
        if not isinstance(atom, Digit):
            return bindings[atom] if atom in bindings else of(atom)  # type: ignore[index]
        quotient = substitute(atom.base, bindings) // substitute(atom.divisor, bindings)
        return quotient if atom.modulus is None else quotient % substitute(atom.modulus, bindings)

    return total(product(map(replaced, atoms)) * coefficient for atoms, coefficient in size.terms.items())


def locate(index: Sequence[Size], bindings: Bindings) -> Shape:
    return tuple(merge_digits(substitute(i, bindings)) for i in index)


def evaluate(size: Size, bindings: Bindings) -> int:
    return int(substitute(size, bindings))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    return merge_digits(total(i * product(shape[dim + 1 :]) for dim, i in enumerate(index)))


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major position, which is taken to be in range."""
    index: list[Size] = []
    outermost = next((dim for dim, extent in enumerate(shape) if extent != 1), 0)
    for dim, extent in reversed(list(enumerate(shape))):
        index.append(0 if extent == 1 else position if dim == outermost else position % extent)
        position = position // extent
    return tuple(reversed(index))


def merge_digits(size: Size) -> Size:
    """Joins neighbouring digits of one number: `i // 8 * 8 + i % 8` is `i`."""
    found = [
        (atom, term(coefficient, atoms[:at] + atoms[at + 1 :]))
        for atoms, coefficient in terms(size).items()
        for at, atom in enumerate(atoms)
        if isinstance(atom, Digit)
    ]
    for low, weight in found:
        for high, high_weight in found:
            if low.modulus is None or high.base != low.base or high_weight != weight * low.modulus:
                continue
            if high.divisor == low.divisor * low.modulus:
                joined = low.base // low.divisor
                joined = joined if high.modulus is None else joined % (low.modulus * high.modulus)
                return merge_digits(size - weight * of(low) - high_weight * of(high) + weight * joined)
    return size


@lru_cache(1 << 16)
def is_nonnegative(size: Size) -> bool:
    """True if that is provable for every value of the variables."""
    least = bound(size, upper=False)
    if least is None:
        return False
    # With each size written as its own minimum plus a remainder, no term may be negative.
    shifted = total(
        product(of(atom) + _minimum(atom) for atom in atoms) * coefficient
        for atoms, coefficient in terms(least).items()
    )
    return all(coefficient >= 0 for coefficient in terms(shifted).values())


def as_extent(size: Size) -> Size:
    """Plans take a symbolic dim to be at least 1, and to grow with its symbols. Any other must become a constant."""
    return size if is_nonnegative(size - 1) and _grows(size) else int(size)


def _grows(size: Size) -> bool:
    digits = [atom for atoms in terms(size) for atom in atoms if isinstance(atom, Digit)]
    are_plain = all(x.modulus is None and isinstance(x.divisor, int) and _grows(x.base) for x in digits)
    return are_plain and all(coefficient > 0 for atoms, coefficient in terms(size).items() if atoms)


def bound(size: Size, upper: bool) -> Size | None:
    """A bound over all values of the indices, in terms of symbols; None where none is known."""
    parts = []
    for atoms, coefficient in terms(size).items():
        ranges = [_atom_range(atom) for atom in atoms]
        varying = [low for low, high in ranges if low != high]
        ends = [end for pair in ranges if (end := pair[upper == (coefficient > 0)]) is not None]
        if len(ends) < len(ranges) or (len(varying) > 1 and any(low != 0 for low in varying)):
            return None
        parts.append(product(ends) * coefficient)
    return total(parts)


def range_conditions(index: Sequence[Size], shape: Sequence[Size]) -> tuple[Size, ...]:
    """What must not be negative for `index` to lie inside `shape`."""
    return open_conditions(side for i, extent in zip(index, shape, strict=True) for side in (i, extent - 1 - i))


def open_conditions(conditions: Iterable[Size]) -> tuple[Size, ...]:
    """Those of `condition >= 0` that may fail, in lowest terms, so that the elements of one vector share theirs."""
    reduced = (c // (content(c - constant_term(c)) or 1) for c in conditions if not is_nonnegative(c))
    return tuple(dict.fromkeys(-1 if is_nonnegative(-1 - c) else c for c in reduced))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    quotient, rest = _split(size, divisor)
    return quotient if rest == 0 else None


def sorted_terms(size: Size) -> list[tuple[Monomial, int]]:
    """In reading order: what is added before what is subtracted, large steps first, the constant last."""
    return sorted(terms(size).items(), key=lambda t: (not t[0], t[1] < 0, -len(t[0]), -abs(t[1]), *map(str, t[0])))


def format_sum(parts: Iterable[tuple[int, list[str]]]) -> str:
    text = ""
    for coefficient, factors in parts:
        body = " * ".join(factors if factors and abs(coefficient) == 1 else [*factors, str(abs(coefficient))])
        text += (f" - {body}" if coefficient < 0 else f" + {body}") if text else f"-{body}" if coefficient < 0 else body
    return text or "0"


def _grouped(size: Size) -> str:
    return str(size) if (isinstance(size, int) and size >= 0) or only_atom(size) else f"({size})"


def _from_terms(summed: Mapping[Monomial, int]) -> Size:
    kept = {atoms: coefficient for atoms, coefficient in summed.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _variables_of(atom: Atom) -> Iterable[Symbol | Index]:
    if not isinstance(atom, Digit):
        return (atom,)
    return (v for part in (atom.base, atom.divisor, atom.modulus) if isinstance(part, Expr) for v in part.variables)


def _minimum(size: Atom) -> int:
    if not isinstance(size, Digit):
        return 1
    return int(size.modulus is None and is_nonnegative(size.base - size.divisor))


@lru_cache(1 << 16)
def _atom_range(atom: Atom) -> tuple[Size | None, Size | None]:
    if isinstance(atom, Index):
        return 0, atom.extent - 1
    if isinstance(atom, Symbol):
        return of(atom), of(atom)
    if atom.modulus is not None:
        return 0, atom.modulus - 1
    low, high = bound(atom.base, upper=False), bound(atom.base, upper=True)
    if low is None or high is None or not is_nonnegative(low):
        # A quotient that may be negative is no size, and proofs treat what is left as sizes.
        return (low if isinstance(low, int) else None), None
    return (low // atom.divisor, high // atom.divisor) if indices(atom.base) else (of(atom), of(atom))


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`size` as `quotient * divisor + rest`, with every term that the divisor divides in the quotient."""
    if len(terms(divisor)) != 1:
        return (1, 0) if size == divisor else (0, size)
    ((factors, scale),) = terms(divisor).items()
    parts = []
    for atoms, coefficient in terms(size).items():
        if (coefficient % scale == 0 or not atoms) and all(atoms.count(a) >= factors.count(a) for a in factors):
            left = list(atoms)
            for factor in factors:
                left.remove(factor)
            parts.append(term(coefficient // scale, left))
    quotient = total(parts)
    return quotient, size - quotient * divisor


def _is_below(size: Size, limit: Size) -> bool:
    return is_nonnegative(size) and is_nonnegative(limit - 1 - size)


def _factor(size: Size, divisor: Size) -> tuple[int, Size, Size] | None:
    """`size` as `step * high + low`, where `step` divides the divisor and `low` is below it."""
    steps = {math.gcd(coefficient, content(divisor)) for atoms, coefficient in terms(size).items() if atoms}
    for step in sorted(steps - {1}, reverse=True):
        high, low = _split(size, step)
        if _is_below(low, step):
            return step, high, low
    return None


@lru_cache(1 << 16)
def _floordiv(size: Size, divisor: Size) -> Size:
    quotient, rest = _split(size, divisor)
    if _is_below(rest, divisor):
        return quotient
    if _is_below(rest + divisor, divisor):
        return quotient - 1
    if factored := _factor(rest, divisor):
        step, high, _ = factored
        return quotient + high // (divisor // step)
    if isinstance(digit := only_atom(rest), Digit):
        if digit.modulus is None:
            return quotient + of(Digit(digit.base, digit.divisor * divisor, None))
        if modulus := exact_quotient(digit.modulus, divisor):
            return quotient + of(Digit(digit.base, digit.divisor * divisor, modulus))
    return quotient + of(Digit(rest, divisor, None))


@lru_cache(1 << 16)
def _mod(size: Size, modulus: Size) -> Size:
    _, rest = _split(size, modulus)
    if _is_below(rest, modulus):
        return rest
    if factored := _factor(rest, modulus):
        step, high, low = factored
        return high % (modulus // step) * step + low
    if isinstance(digit := only_atom(rest), Digit) and (
        digit.modulus is None or exact_quotient(digit.modulus, modulus)
    ):
        return of(Digit(digit.base, digit.divisor, modulus))
    return of(Digit(rest, 1, modulus))
