"""How tiles cover a band of axes."""

from __future__ import annotations

from dataclasses import dataclass

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Axis
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules.cost import padding

_MOST_PADDING = 1.4


@dataclass(frozen=True)
class Cover:
    """Tiles of `lanes` over `lines` stretches of `length` positions. No tile crosses from one line into the next."""

    lanes: int
    length: Size
    lines: Size = 1

    @staticmethod
    def of(region: Region, band: Band, lanes: int, is_along_memory: bool) -> Cover:
        """A band is one line, whose indices are divided out once a vector. Where that would be once an element,
        each run of its last axis is a line, if the tiles fit that well enough.
        """
        last = band[-1].extent if is_along_memory and divides_each_element(band) else None
        if isinstance(last, int) and padding(last, lanes) <= _MOST_PADDING:
            return Cover(lanes, last, region.extent(band[:-1]))
        return Cover(lanes, region.extent(band))

    @property
    def tiles(self) -> Size:
        return self.lines * expr.ceildiv(self.length, self.lanes)

    def position(self, builder: Builder, name: str, tile: Size, axis: Axis | None) -> Size:
        """The row-major positions in the band that a tile's lanes have."""
        lane = builder.lanes(axis)
        if self.lines == 1:
            return builder.variable(name, tile * self.lanes + lane, self.length)
        per_line = expr.ceildiv(self.length, self.lanes)
        line = builder.variable("line", tile // per_line, self.lines)
        return line * self.length + builder.variable(name, tile % per_line * self.lanes + lane, self.length)


def divides_each_element(band: Band) -> bool:
    return len(band) > 1 and expr.content(band[-1].extent) % 4 != 0
