"""The window schedule's form for images: each lane computes a patch of neighbours along several axes.

A patch spans whole strides or scales, so that the divisions and the guards of its windows fold to constants.
"""

from __future__ import annotations

from collections.abc import Sequence

from dnnc.ir import expr
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Point
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Region
from dnnc.lowering.scalars import convert
from dnnc.lowering.schedules import pointwise
from dnnc.lowering.schedules.patch_cost import Patch, applies, configs, sums, weights
from dnnc.lowering.target import Buffer
from dnnc.lowering.widening import Widening

__all__ = ["Patch", "applies", "build", "configs"]

_PACKING_LANES = 128


def build(region: Region, config: Patch) -> list[Kernel]:
    emitter, kernels = Widening(region.emitter()), []
    for node, dim in (weights(region) if config.lanes[0] > config.threads else {}).items():
        packed, kernel = _pack(region, region.buffers[node], dim)
        emitter.buffers = {**emitter.buffers, node: packed}
        kernels.append(kernel)

    def prepare(points: Sequence[Point]) -> None:
        for window in sums(region) if config.looped else ():
            emitter.sum_in_one_loop(window, points, config.looped)

    return [*kernels, pointwise.nest(region, config, emitter, prepare)]


def _pack(region: Region, source: Buffer, dim: int) -> tuple[Buffer, Kernel]:
    """Copies it, so that memory runs along `dim`."""
    builder, count = Builder(region.buckets), expr.product(source.shape)
    order = (*(other for other in range(len(source.shape)) if other != dim), dim)
    packed, blocks = (
        Buffer.dense("packed", source.dtype.arithmetic, source.shape, order),
        expr.ceildiv(count, _PACKING_LANES),
    )
    position = builder.block_id(blocks) * _PACKING_LANES + builder.lanes(builder.axis(_PACKING_LANES))
    index = expr.unflatten(builder.variable("i", position, count), source.shape)
    builder.store(
        builder.address(packed, index), convert(builder, builder.load(builder.address(source, index)), packed.dtype)
    )
    return packed, builder.finish(f"{region.name}_window_pack", blocks, _PACKING_LANES // 32)
