import pytest
from support import program

import dnnc
from dnnc.ir.graph import Map
from dnnc.passes.contract import contract
from dnnc.passes.expand import expand
from dnnc.passes.simplify import simplify


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("%y = mul(%x, 1) |> sub(0) |> div(1) |> detach()", []),
        ("%y = add(%x, 0)", ["add"]),  # -0 + 0 is +0
        ("%y = div(%x, 8)", ["mul"]),
        ("%y = div(%x, 3)", ["div"]),
        ("%a = exp(%x) %b = exp(%x) %y = add(%a, %b)", ["exp", "add"]),
        ("%w = reorder(%x) : f64 %y = reorder(%w) : f32", []),
        ("%n = reorder(%x) : f16 %y = reorder(%n) : f32", ["cast", "cast"]),
        ("%y = mul(%x, 3) |> add(2)", ["fma"]),
        ("%p = mul(%x, 3) %y = add(%p, 2)", ["mul", "add"]),
    ],
)
def test_what_is_left(body, ops):
    graph = simplify(contract(expand(dnnc.parse(program("%x: f32[4]", body)).entry, {})))
    assert [node.op for node in graph.nodes() if isinstance(node, Map)] == ops
