import pytest
import torch
from support import DEVICE, INF, NAN, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops


def gradient(size, index, cotangent):
    x = cotangent.new_zeros(size).requires_grad_()
    return torch.autograd.grad(ops.gather(x, index, 0), x, cotangent)[0]


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [
        ((5, 30), (5, 1), 1),
        ((4, 3, 2), (4, 6, 2), -2),
        ((7, 16), (40, 1), 0),
        ((1, 9), (3, 20), 1),
        ((1,), (12,), 0),
        ((3, 4), (3, 0), 1),
    ],
)
def test_against_pytorch(shape, index_shape, axis):
    index = torch.randint(shape[axis], index_shape, device=DEVICE)
    assert_matches(lambda x: ops.gather(x, index, axis), lambda x: x.take_along_dim(index, axis), randn(*shape))


@pytest.mark.parametrize("repeats", [1, 5])
def test_an_index_out_of_range_reads_and_writes_nothing(repeats):
    index = tensor([-1, 3, 2**32, 1, -(2**63)] * repeats, torch.long)
    assert_same(ops.gather(tensor([NAN, 7, INF]), index, 0), [0, 0, 0, 7, 0] * repeats)
    assert_same(gradient(3, index, tensor([NAN, INF, 1, 1, 1] * repeats)), [0, repeats, 0])


def test_nothing_to_gather_from():
    assert_same(ops.gather(tensor([]), tensor([0, 1], torch.int), 0), [0, 0])


def test_the_gradient_of_repeated_indices_is_accurate_and_heeds_no_order():
    index, order = torch.randint(4, [3000], device=DEVICE), torch.randperm(3000, device=DEVICE)
    cotangent = randn(3000) * tensor([1e-30, 1, 1e30, 0])[index]
    found, exact = (
        gradient(4, index, cotangent),
        cotangent.new_zeros(4).double().index_add(0, index, cotangent.double()),
    )
    torch.testing.assert_close(found.double(), exact, rtol=2e-7, atol=0)
    assert_same(gradient(4, index[order], cotangent[order]), found)


@pytest.mark.parametrize(("rows", "count"), [(3, 40), (50, 12), (12, 50)])
def test_an_embeddings_gradient(rows, count):
    function = compiled(f"%x: f32[{rows}, 6], %index: s64[{count}, 1]", "%y = gather(%x, %index, axis = 0)")
    index = torch.cat([torch.randint(-1, rows // 2 + 1, (count - 1, 1)), torch.tensor([[rows]])]).to(DEVICE)
    is_there = (index >= 0) & (index < rows)
    assert_matches(lambda x: function(x, index), lambda x: x[index[:, 0] % rows] * is_there, randn(rows, 6))


def test_gradients_that_are_not_finite():
    index, cotangent = torch.arange(10, device=DEVICE) // 2, tensor([INF, 1, -INF, -INF, INF, -INF, NAN, 1, 2, 3])
    assert_same(gradient(6, index, cotangent), [INF, -INF, NAN, NAN, 5, 0])


@pytest.mark.parametrize("x", ["f16[N, 200]{ba}", "f8_e5m2[N, 200]", "s64[N, 200]", "u4[N, 200]", "f32[3, 200]{aB16b}"])
def test_types_and_layouts(x):
    check(compiled(f"%x: {x}, %index: u8[1, K]", "%y = gather(%x, %index, axis = 1)"), N=3, K=12)


def test_the_infinities_of_f8_e5m2_are_gathered():
    x = tensor([INF, 1, -INF]).to(torch.float8_e5m2)
    assert_same(ops.gather(x, tensor([2, 0, 9], torch.int32), 0).float(), [-INF, INF, 0])


def test_in_place():
    x = torch.arange(5000.0, device=DEVICE)
    expected = x.flip(0)
    assert_same(ops.gather(x, expected.long(), 0, out=x), expected)


def test_a_cell_looks_up_its_inputs_but_not_its_state():
    def scanned(statement):
        return dnnc.compile(
            dnnc.parse(f"""
            func @cell(%token: s64[2, 1], %h: f32[2, 8], %table: f32[5, 8]) {{ %next = {statement} return %next }}
            func @main(%tokens: s64[T, 2, 1], %h: f32[2, 8], %table: f32[5, 8]) {{
              %ys = scan(@cell, inputs = [%tokens], state = [%h], weights = [%table])
              return %ys
            }}""")
        )

    tensors = torch.randint(5, (6, 2, 1), device=DEVICE), randn(2, 8), randn(5, 8)
    running_sum = scanned("gather(%table, %token, axis = 0) |> add(%h)")
    assert_matches(running_sum, lambda tokens, h, table: h + table[tokens[..., 0]].cumsum(0), *tensors)
    with pytest.raises(dnnc.Error, match="only from its inputs and weights"):
        scanned("gather(%h, %token, axis = 1) |> add(%h)")(*tensors)


@pytest.mark.parametrize(
    ("index", "message"),
    [(lambda x: x, "must be integers"), (lambda x: x[0].long(), "with 2 dims"), (lambda x: x.T.long(), "broadcast")],
)
def test_mistakes(index, message):
    with pytest.raises(dnnc.Error, match=message):
        ops.gather(x := randn(2, 3), index(x), 1)
