"""A backward pass as a statement, which is how oneDNN's backward primitives are written. Only the text form has it."""

from __future__ import annotations

from collections.abc import Sequence

from dnnc.errors import Error
from dnnc.ir.graph import Const, Node, topological
from dnnc.ir.maps import to_float
from dnnc.passes.backpropagate import active_nodes, backpropagate, scan_results
from dnnc.primitives.registry import primitive_of_type


@primitive_of_type(lambda _, first: first.dtype)
def gradient(results: Sequence[Node], cotangents: Sequence[Node], sources: Sequence[Node]) -> tuple[Node, ...]:
    """The gradient of each source, in f32 or f64, from a cotangent for each result. The results must depend on them."""
    if not sources or [y.shape for y in results] != [dy.shape for dy in cotangents]:
        raise Error("gradient needs a source, and for each result a cotangent of its shape")
    nodes = topological(results)
    for x in sources:
        if not x.dtype.is_float or not (x.is_empty or x in nodes):
            raise Error(f"{x.name!r} has no gradient: it must be floats that the results are computed from")
    seeds = zip(results, cotangents, strict=True)
    found = backpropagate(nodes, active_nodes(nodes, sources), seeds, scan_results(nodes))
    return tuple(to_float(found.get(x, Const(x.dtype, x.shape, (), 0))) for x in sources)
