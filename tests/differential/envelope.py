"""What right results may be, element by element.

The float64 evaluator runs a graph again and again, and each time moves every inexact value at random by some 16
roundings of its own type. A result must lie among those runs. So there is no tolerance to choose: a copy must be exact,
and only an element that cancels, or that lies next to a tie, a kink or an overflow, gets room. No outlier is excused.
"""

import math
import random

import torch

from dnnc.ir.dtypes import F32, F64
from dnnc.ir.graph import Blend, Const, Dot, Map, Reduce, Scan, View, Window
from dnnc.runtime.devices import CPU
from dnnc.runtime.evaluator import Evaluator, round_to

_NOISE = {F32: 2.0**-20, F64: 2.0**-48}
_MOST_RUNS = 48
_CORRECTLY_ROUNDED = {"add", "sub", "mul", "div", "sqrt", "cast"}
_EXACT = {"select", "abs", "uniform", "min", "max", "floor", "ceil", "round", "sign"}


def assert_among(runs, results, what, by_value=False):
    """`runs(n)` gives the results of run n, of which 0 is the exact one. More are made only while some do not fit.

    `by_value` is for results of another formula. It ignores their NaNs, as of a norm's slope at 0, and zeros' signs.
    """
    results, envelopes = [y.detach().cpu().double() for y in results], [_Envelope(y.double()) for y in runs(0)]
    assert [y.shape for y in results] == [envelope.exact.shape for envelope in envelopes], what
    for run in range(1, _MOST_RUNS):
        for envelope, y in zip(envelopes, runs(run), strict=True):
            envelope.add(y.double())
        misfits = [envelope.misfits(y, by_value) for envelope, y in zip(envelopes, results, strict=True)]
        if not any(misfit.any() for misfit in misfits):
            return
    at = next(at for at, misfit in enumerate(misfits) if misfit.any())
    index, envelope = tuple(misfits[at].nonzero()[0].tolist()), envelopes[at]
    raise AssertionError(
        f"{what} {at}: {misfits[at].sum()} of {misfits[at].numel()} are wrong. At {index} it is {results[at][index]}, "
        f"not {envelope.exact[index]} (from {envelope.low[index]} to {envelope.high[index]})"
    )


class _Envelope:
    """Where some runs overflow or give NaN and others do not, anything goes."""

    def __init__(self, exact):
        self.exact = self.low = self.high = exact
        self.is_open = self.has_any_sign = torch.zeros_like(exact, dtype=torch.bool)

    def add(self, y):
        self.low, self.high = torch.fmin(self.low, y), torch.fmax(self.high, y)
        self.is_open = self.is_open | (_kind(y) != _kind(self.exact))
        self.has_any_sign = self.has_any_sign | (y != 0) | (y.signbit() != self.exact.signbit())

    def misfits(self, y, by_value):
        width = self.high - self.low
        is_outside = (y < self.low - width) | (y > self.high + width)
        is_other_zero = (self.exact == 0) & ~self.has_any_sign & (y.signbit() != self.exact.signbit())
        is_wrong = ~self.is_open & ((_kind(y) != _kind(self.exact)) | is_outside)
        return is_wrong & ~y.isnan() if by_value else is_wrong | is_other_zero


def _kind(x):
    return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()


class Noisy(Evaluator):
    """Run 0 is the plain evaluator. The freedoms that the others take are those that the docs give to kernels."""

    def __init__(self, sizes, run):
        super().__init__(sizes, CPU)
        self.number, self.generator = run, torch.Generator()
        self.strength = 0 if run == 4 else 1 if run % 4 else 1 / 16
        """Some runs do little but round. Only those find where a small term is lost whole, as in `log(1 + x) == 0`."""
        self.cell_noise = 0
        """Inside a recurrence, where functions are quicker, and 16-bit values need only that precision."""

    def node(self, node, operands):
        y = super().node(node, operands)
        if not self.number or not node.dtype.is_float or not isinstance(node, Const | Map | Reduce | Dot):
            return y
        if isinstance(node, Const):
            return y.float().double() if node.dtype is F32 else y
        # A value that the backward pass computes again gets the same noise again.
        checksum = (y[0] if isinstance(node, Reduce) else y).view(torch.int64).sum()
        self.generator.manual_seed(hash((self.number, int(checksum))))
        if isinstance(node, Reduce):
            return self._reduction(node, operands[0], y)
        return self._product(node, *operands, y) if isinstance(node, Dot) else self._map(node, operands, y)

    def scan(self, node: Scan, operands):
        narrow = [_coarseness(x) for x in node.body.nodes()]
        self.cell_noise = max([2 * _NOISE[F32], *narrow]) * any(x.dtype is F32 for x in node.body.nodes())
        results = super().scan(node, operands)
        self.cell_noise = 0
        if not self.number:
            return results
        # In parallel over time the steps are summed in another order.
        return [self._any_zero(self._maybe(y.isinf(), math.nan, y)) if y.is_floating_point() else y for y in results]

    def _map(self, node, operands, y):
        x, size = operands[0].double(), y.abs()
        if node.dtype not in _NOISE:
            y = self._maybe((y == 0) & (x != 0), -y, y)
            return self._moved(node, y, size, self.cell_noise) if self.cell_noise else y
        if node.op in _EXACT:
            return y if node.op in ("select", "abs") else self._any_zero(y)
        if node.op == "mul" and any(map(_is_padded, node.operands)):
            y = self._maybe((x == 0) | (operands[1] == 0), 0, y)  # padding may be skipped
        if node.op in _CORRECTLY_ROUNDED and not (self.cell_noise and node.op in ("div", "sqrt")):
            is_exact = y.float() == y if node.dtype is F32 else torch.tensor(node.op == "cast")
            return self._moved(node, y, torch.where(is_exact, 0, size))
        if node.op in ("exp", "fast_exp", "expm1", "logistic", "softplus", "pow", "fast_pow", "tensor_pow"):
            size = size * (1 + size.log().abs())
        size = size + 0.25 * (node.op == "normal_cdf")
        y = self._maybe(y.abs() < 2 * torch.finfo(node.dtype.storage).tiny, 0, y)
        return self._any_zero(self._moved(node, y, size, self.cell_noise))

    def _product(self, node, a, b, y):
        """A blend rounds its weights relative to the greatest so far, and skips the tiles that are masked whole."""
        if not isinstance(node, Blend):
            return self._sum(node, y, a.abs() @ b.abs(), a.shape[-1], self.cell_noise)
        weights = node.operands[0]
        size = (a.abs() + torch.finfo(weights.dtype.storage).tiny) @ b.abs()
        y = self._maybe((a == 0).double() @ (~b.isfinite()).double() > 0, 0, y)
        return self._sum(node, y, size, a.shape[-1], _coarseness(node) or _coarseness(weights))

    def _reduction(self, node, x, parts):
        first, count = parts[0], x.numel() // max(parts[0].numel(), 1)
        size = x.abs().sum(node.axes, keepdim=True) if node.axes else x.abs()
        match node.monoid:
            case "add":
                return [self._sum(node, first, size, 1 if isinstance(node, Window) else count)]
            case "mul":
                exponents = x.abs().log2().nan_to_num(0, 0, 0).abs().sum(node.axes, keepdim=True)
                return [self._maybe(exponents > 125, math.nan, self._moved(node, first, first.abs() * count))]
            case "softmax":
                return [self._any_zero(first), self._sum(node, parts[1], parts[1] * 2, count)]
            case "moments":
                mean, squares = self._sum(node, first, size / count, count), parts[1]
                spread = squares + (squares / count).sqrt() * size + _NOISE[node.dtype] * size**2 / count
                mean = self._maybe(mean.isinf() | (size > torch.finfo(node.dtype.storage).max), math.nan, mean)
                return [
                    mean,
                    self._maybe(
                        spread > torch.finfo(node.dtype.storage).max,
                        math.nan,
                        self._sum(node, squares, spread, count).abs(),
                    ),
                    parts[2],
                ]
        return [self._any_zero(first), *parts[1:]]

    def _sum(self, node, y, size, count, noise=0):
        """The order is open, so terms that cancel may overflow first."""
        limits = torch.finfo(node.dtype.storage)
        size = size + count * limits.tiny / 16 * (size > 0)
        y = self._moved(node, y, size, max(noise, _NOISE[node.dtype] * (1 + count**0.5 / 8)))
        return self._any_zero(self._maybe((size > limits.max) & (size.isfinite() | y.isinf()), math.nan, y))

    def _moved(self, node, y, size, noise=0):
        limits = torch.finfo(node.dtype.storage)
        reach = (self.strength * max(noise, _NOISE.get(node.dtype, 0)) * size).nan_to_num(0, 0, 0)
        share = self._by_value(node, y) if isinstance(node, Map) and node.dtype in _NOISE else 2 * self._uniform(y) - 1
        y = torch.where(reach > 0, y + (reach + limits.tiny * limits.eps) * share, y)
        return y.float().double() if node.dtype is F32 else round_to(y, node.dtype)

    def _by_value(self, node, y):
        """From -1 to 1, and the same for equal values, so that a scalar op keeps its operands' ties."""
        bits, rng = y.view(torch.int64), random.Random(f"{self.number} {node.op}")
        for _ in range(2):
            bits = (bits ^ (bits >> 32) ^ rng.getrandbits(62)) * (rng.getrandbits(62) | 1)
        return bits.double() / 2**63

    def _any_zero(self, y):
        return self._maybe(y == 0, -y, y)

    def _maybe(self, where, other, y):
        return torch.where(where & (self._uniform(y) < 0.5), other, y) if where.any() else y

    def _uniform(self, like):
        return torch.rand(like.shape, generator=self.generator, dtype=torch.float64)


def _is_padded(node):
    is_passed_on = isinstance(node, View) or (isinstance(node, Map) and node.op == "cast")
    return is_passed_on and (getattr(node, "guards", ()) or _is_padded(node.operands[0]))


def _coarseness(node):
    """The last place of a 16-bit value, or of a TF32 product's operands."""
    if isinstance(node, Dot) and node.precision == "tf32":
        return 2.0**-10
    return torch.finfo(node.dtype.storage).eps if node.dtype.is_float and node.dtype.bits == 16 else 0
