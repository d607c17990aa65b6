"""The choice to copy a product's sources into better layouts first, as a convolution's from nchw to nhwc."""

from __future__ import annotations

from dataclasses import dataclass

from dnnc.ir import expr
from dnnc.ir.expr import Index
from dnnc.ir.graph import Map, Node
from dnnc.ir.groups import Element, Group, spread, without_ones
from dnnc.ir.products import parts_of
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import contraction
from dnnc.lowering.schedules.config import Estimates
from dnnc.lowering.schedules.cut import Cut
from dnnc.lowering.schedules.product_cost import copy_microseconds, lie_of
from dnnc.lowering.target import VECTOR_BYTES, Buffer


@dataclass(frozen=True)
class Relaid(Cut):
    def __str__(self) -> str:
        return "relaid"


def configs(region: Region) -> Estimates:
    if better := _better_buffers(region):
        moved = (2 * region.buckets.most(x.span) * x.dtype.itemsize for x in better.values())
        fastest = min(time for _, time in contraction.configs(parts(region)[-1]))
        yield Relaid("relaid", 0, ()), sum(map(copy_microseconds, moved)) + fastest


def parts(region: Region) -> list[Region]:
    """The copies, and then the products."""
    better, regions = _better_buffers(region), []
    for node, buffer in better.items():
        axes = tuple(Index(f"a{dim}", extent) for dim, extent in enumerate(without_ones(node.shape)))
        copy, index = Map(node.dtype, node.shape, (node,), "cast"), spread(axes, node.shape)
        group = Group(axes, axes, reads=[Element(node, index)], writes=[Element(copy, index)])
        buffers = {node: region.buffers[node], copy: buffer}
        regions.append(Region(f"{region.name}_{buffer.name}", group, buffers, region.buckets, region.target))
    return [*regions, Region(region.name, region.group, region.buffers | better, region.buckets, region.target)]


def _better_buffers(region: Region) -> dict[Node, Buffer]:
    """For each image that is not read in whole vectors, but would be with its second dim last."""
    group, better = region.group, {}
    loaded = {read.node for read in group.reads}
    factors = (factor for product in group.products for factor in group.factors(product))
    for node, at in (part for factor in factors for part in parts_of(factor, loaded) if part.node in loaded):
        if node.rank > 2 and (expr.has_digits(*at) or len(group.matrix[1]) > 1):
            own = region.buffers[node]
            other = Buffer.dense(f"{own.name}_relaid", node.dtype, node.shape, (0, *range(2, node.rank), 1))
            if lie_of(own, at, region.buckets).alignment < VECTOR_BYTES <= lie_of(other, at, region.buckets).alignment:
                better[node] = other
    return better
