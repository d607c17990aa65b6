"""Joins unrolled accesses to neighbouring elements into one wide access."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from dnnc.lowering.kernel import Branch, Load, Loop, Meet, Op, Store
from dnnc.lowering.target import VECTOR_BYTES


def vectorize(body: list[Op]) -> list[Op]:
    neighbours: dict[object, dict[int, int]] = defaultdict(dict)
    barriers = 0
    for position, op in enumerate(body):
        barriers += isinstance(op, Meet)
        if isinstance(op, Loop | Branch):
            op.body = vectorize(op.body)
        if isinstance(op, Branch):
            op.otherwise = vectorize(op.otherwise)
        if isinstance(op, Load | Store) and _is_joinable(op):
            neighbours[type(op), barriers, replace(op.address, displacement=0)][op.address.displacement] = position
    result: list[Op | None] = list(body)
    for positions in neighbours.values():
        sample = body[next(iter(positions.values()))]
        assert isinstance(sample, Load | Store)
        width = math.gcd(sample.address.alignment, VECTOR_BYTES // sample.address.buffer.dtype.itemsize)
        for start in sorted({displacement // width * width for displacement in positions}):
            for run in _full_runs(range(start, start + width), positions.keys()):
                _join(result, [positions[displacement] for displacement in run])
    return [op for op in result if op is not None]


def _is_joinable(op: Load | Store) -> bool:
    exchanges = op.waits if isinstance(op, Load) else op.publishes or op.joining
    return (
        op.address.buffer.aligned and op.address.offset is not None and bool(op.address.offset.axes) and not exchanges
    )


def _full_runs(span: range, present: Set[int]) -> Iterator[range]:
    """Only elements that the kernel reads anyway are known to be inside the buffer."""
    if len(span) > 1 and present >= set(span):
        yield span
    elif len(span) > 2:
        yield from _full_runs(span[: len(span) // 2], present)
        yield from _full_runs(span[len(span) // 2 :], present)


def _join(body: list[Op | None], positions: list[int]) -> None:
    """A load moves up to the first of its parts, and a store down to the last."""
    loads = [op for position in positions if isinstance(op := body[position], Load)]
    stores = [op for position in positions if isinstance(op := body[position], Store)]
    for position in positions:
        body[position] = None
    if loads:
        body[min(positions)] = replace(loads[0], results=tuple(load.results[0] for load in loads))
    else:
        body[max(positions)] = replace(stores[0], values=tuple(store.values[0] for store in stores))
