import itertools
import math
import re

import pytest
import torch
from support import INF, assert_matches, check, compiled, kernels_for, randn

import dnnc
from dnnc import ops
from dnnc.runtime.executable import Executable

HALF = {"rtol": 4e-3, "atol": 4e-3}


def reference(q, k, v, mask=None, scale=None, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + (0 if mask is None else mask)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -INF)
    return scores.softmax(-1) @ v


def operands(heads=2, groups=2, queries=37, keys=37, depth=16, width=16, dtype=torch.float32, batch=2):
    shapes = (heads, queries, depth), (groups, keys, depth), (groups, keys, width)
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


def schedules(function):
    return [kernel.config.schedule for kernel in function.kernels]


@pytest.fixture
def largest_buffer(monkeypatch):
    """The most elements that any kernel so far has been handed at once."""
    sizes, prepare = [], Executable.plan

    def plan(self, tensors, outs, dims, *others):
        found = prepare(self, tensors, outs, dims, *others)
        sizes.extend(dnnc.ir.expr.evaluate(x.span, dims) for launch in found.launches for x in launch.nest.buffers)
        return found

    monkeypatch.setattr(Executable, "plan", plan)
    return lambda: max(sizes)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"heads": 6, "queries": 21, "keys": 70},
        {"heads": 3, "groups": 1, "queries": 70, "keys": 19, "batch": 1},
        {"depth": 40, "width": 24, "dtype": torch.float16},
        {"queries": 1, "heads": 4},
        {"queries": 1, "keys": 1},
    ],
)
def test_matches_pytorch(sizes, causal):
    tolerance = HALF if "dtype" in sizes else {}
    ours, theirs = (lambda *qkv, f=f: f(*qkv, causal=causal) for f in (ops.attention, reference))
    assert_matches(ours, theirs, *operands(**sizes), **tolerance)
    assert "keys" in sizes or schedules(ops.attention) == ["blend"]


@pytest.mark.parametrize("lanes", [(16, 16), (32, 16), (16, 32)])
@pytest.mark.parametrize("length", [64, 75])
def test_causal_tiles(choose, lanes, length):
    choose(lambda legal: next((x for x in legal if x.schedule == "blend" and x.lanes[:2] == lanes), legal[0]))
    ours, theirs = (lambda *qkv, f=f: f(*qkv, causal=True) for f in (ops.attention, reference))
    assert_matches(ours, theirs, *operands(1, 1, length, length, batch=1, dtype=torch.float16), **HALF)


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_share_a_long_sweep(choose, causal):
    choose(lambda legal: next((x for x in legal if x.schedule == "blend" and x.pieces == 3), legal[0]))
    ours, theirs = (lambda *qkv, f=f: f(*qkv, causal=causal) for f in (ops.attention, reference))
    function = compiled("%q: f32[1, 2, 3, 16], %k: f32[1, 1, 900, 16]", "%y = attention(%q, %k, %k)")
    check(function)
    assert [kernel.config.pieces for kernel in function.kernels] == [3, 3]
    assert_matches(ours, theirs, *operands(2, 1, 3, 900, batch=1))


@pytest.mark.parametrize("shape", [(2, 1, 1, 37), (4, 37, 37), (37,)])
def test_a_mask_and_a_scale_have_gradients(shape):
    tensors = *operands(heads=4), randn(*shape), randn().abs()
    assert_matches(ops.attention, reference, *tensors, rtol=1e-4, atol=1e-5)


def test_rounding_by_tiles_passes_the_check():
    check(compiled("%q: bf16[1, 1, 40, 16], %k: bf16[1, 1, 700, 16]", "%y = attention(%q, %k, %k)"))


def test_masked_rows_and_large_offsets():
    q, k, v = operands(queries=3, keys=40)
    mask = torch.zeros_like(q[0, 0, :, :1]).repeat(1, 40)
    mask[0], mask[1, :35], mask[2] = -INF, -INF, torch.finfo(torch.float32).min
    y = ops.attention(q, k, v, mask)
    assert y[:, :, 0].isnan().all()
    torch.testing.assert_close(y[:, :, 1:], reference(q, k, v, mask)[:, :, 1:])
    y = ops.attention(q.requires_grad_(), k, v, mask, inf_as_zero=True)
    assert not y[:, :, 0].any()
    assert torch.autograd.grad(y.sum(), q)[0].isfinite().all()


WRITTEN_OUT = """
  %kt = transpose(%k, order = [0, 1, 3, 2])
  %query = iota(shape = [S, 1], axis = 0)
  %key = iota(shape = [S], axis = 0)
  %seen = le(%key, %query)
  %s = matmul(%q, %kt) |> mul(0.25) |> select(-inf, %seen) : f32
  %p = softmax(%s, axis = -1) : f16
  %y = matmul(%p, %v)
"""
QKV = ", ".join(f"%{name}: f16[2, 2, S, 16]" for name in "qkv")


def test_the_written_out_form_gets_the_same_kernel():
    stated, written = compiled(QKV, "%y = attention(%q, %k, %v, causal = true)"), compiled(QKV, WRITTEN_OUT)
    assert torch.equal(check(stated, S=150), check(written, S=150))
    ((first,), (second,)) = stated.kernels, written.kernels
    assert first.config == second.config
    assert [first.source.count(word) for word in ("tl.dot", "for ")] == [
        second.source.count(word) for word in ("tl.dot", "for ")
    ]


def test_a_causal_mask_in_pytorch_skips_tiles():
    def attend(q, k, v):
        position = torch.arange(q.shape[2], device=q.device)
        return (q @ k.mT * 0.3).masked_fill(position[:, None] < position, -INF).softmax(-1) @ v

    ours, tensors = dnnc.jit(attend), operands(1, 1, 150, 150, batch=1, dtype=torch.bfloat16)
    torch.testing.assert_close(ours(*tensors), attend(*tensors), rtol=2e-2, atol=2e-2)
    assert ours.kernels[0].source.count("for ") == 2


def capped(stages):
    return lambda legal: next((x for x in legal if getattr(x, "registers", 0) and x.stages == stages), legal[0])


@pytest.mark.parametrize(("stages", "is_masked"), [(1, False), (2, False), (2, True), (3, True)])
def test_blocks_that_take_turns(choose, stages, is_masked):
    choose(capped(stages))
    tensors = operands(2, 2, 144, 144, 64, 64, torch.float16, batch=1)
    masks = [randn(1, 1, 1, 144, dtype=torch.float16)] * is_masked
    ours, theirs = (lambda *qkv, f=f: f(*qkv, causal=True) for f in (ops.attention, reference))
    assert_matches(ours, theirs, *tensors, *masks, rtol=1e-2, atol=1e-2)
    assert ops.attention.kernels[0].config.registers


@pytest.mark.parametrize(
    ("mask", "order"),
    [
        ("", ["dot", "copy", "dot_wait", "dot", "dot_wait"]),
        (", %m", ["dot", "dot_wait", "load", "copy", "dot", "dot_wait"]),
    ],
)
def test_loads_start_once_their_buffers_are_free(choose, mask, order):
    choose(capped(2))
    parameters = ", ".join(f"%{x}: bf16[8, 8, 2048, 128]" for x in "qkv") + ", %m: f32[8, 1, 1, 2048]"
    function = compiled(parameters, f"%y = attention(%q, %k, %v{mask})")
    (kernel,) = kernels_for(function, 90)
    step = kernel.compile().asm["ttgir"].split("scf.for")[1].split("scf.yield")[0]
    ops_in_order = re.findall(r"(?:warp_group_|local_|async_)(dot_wait|dot|load|copy)", step)
    assert [op for op, _ in itertools.groupby(ops_in_order)] == order


def test_values_of_a_named_width_have_a_gradient():
    function = compiled("%q: f32[1, 1, 9, 16], %v: f32[1, 1, 9, W]", "%y = attention(%q, %q, %v)")
    assert_matches(function, lambda q, v: reference(q, q, v), randn(1, 1, 9, 16), randn(1, 1, 9, 5))


def test_a_sliding_window_with_dropout_and_a_cap(largest_buffer):
    def attend(q, k, v, seed, drop):
        ahead = torch.arange(90, device=q.device)[:, None] - torch.arange(90, device=q.device)
        scores = torch.where((ahead >= 0) & (ahead < 20), (q @ k.mT / 4).tanh() * 4, -INF)
        return drop(scores.softmax(-1), seed) @ v

    seed, tensors = torch.tensor(3, device=randn().device), operands(1, 1, 90, 90, batch=1)
    ours = dnnc.jit(lambda *qkv: attend(*qkv, seed, lambda p, seed: ops.dropout(p, seed, 0.25)))
    draws = ops.random(seed, [1, 1, 90, 90])
    theirs = lambda *qkv: attend(*qkv, seed, lambda p, _: p * (draws >= 0.25) / 0.75)  # noqa: E731
    assert_matches(ours, theirs, *tensors)
    assert schedules(ours) == ["blend"]


def test_neither_pass_stores_the_scores(largest_buffer):
    tensors = [x.requires_grad_() for x in operands(2, 1, 130, 130, batch=1)]
    ops.attention(*tensors, causal=True).sum().backward()
    assert largest_buffer() == math.prod(tensors[0].shape)


def test_probabilities_that_are_returned_keep_their_rounding():
    function = compiled(QKV, WRITTEN_OUT, "%y, %p")
    check(function, S=20)
    assert "blend" not in schedules(function)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("f32", 96), ("f16", 512)])
def test_the_first_choice_fits_the_gpu(dtype, depth, capability):
    shared_bytes = {80: 99 << 10, 90: 227 << 10}[capability]
    function = compiled(", ".join(f"%{x}: {dtype}[1, 8, 1024, {depth}]" for x in "qkv"), "%y = attention(%q, %k, %v)")
    for kernel in kernels_for(function, capability, shared_bytes):
        assert kernel.compile().shared_bytes <= shared_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": (2, 3, 5, 16), "v": (2, 3, 5, 16)}, "must divide"),
        ({"v": (2, 2, 6, 16)}, "attention takes"),
        ({"mask": (3, 1, 1, 1, 5)}, "must broadcast"),
    ],
)
def test_bad_shapes(change, message):
    shapes = {"q": (2, 4, 5, 16), "k": (2, 2, 5, 16), "v": (2, 2, 5, 16)} | change
    with pytest.raises(dnnc.Error, match=message):
        ops.attention(**{name: randn(*shape) for name, shape in shapes.items()})


def test_weights_that_are_their_own_factor():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return (weights * weights) @ v

    assert_matches(dnnc.jit(attend), attend, *operands(), atol=2e-5)


@pytest.mark.parametrize(
    ("weigh", "is_fused"),
    [
        (lambda p, gain: (p * 1e5).half(), False),
        (lambda p, gain: (p / 1e-5).half(), False),
        (lambda p, gain: (p * gain).half(), False),
        (lambda p, gain: (p * (gain > 0) * 6e4).half(), True),
        (lambda p, gain: p.half().float() * gain, True),
        (lambda p, gain: p.half().float() * 1e-9, True),
    ],
)
def test_factors_of_the_weights_that_f16_does_not_hold(weigh, is_fused):
    def attend(q, k, v, gain):
        weights = weigh((q @ k.mT / 8).softmax(-1), gain)
        return weights @ (v / 8).to(weights.dtype)

    ours, tensors = dnnc.jit(attend), (*operands(1, 1, 8, 40, batch=1), randn(40).abs() + 1e5)
    got, expected = ours(*tensors).double(), attend(*tensors).double()
    assert (got - expected).norm() < 2e-3 * expected.norm()
    assert ("blend" in schedules(ours)) == is_fused


@pytest.mark.parametrize("is_added", [False, True])
def test_a_huge_mask_ahead_of_the_scale(is_added):
    def attend(q, k, v, mask):
        scores = (q @ k.mT).float()
        scores = scores + mask if is_added else scores.masked_fill(mask < 0, -1e30)
        return (scores / 4).softmax(-1).half() @ v

    tensors, mask = operands(1, 1, 8, 200, dtype=torch.float16, batch=1), randn(200)
    mask[:150] = -1e30
    torch.testing.assert_close(dnnc.jit(attend)(*tensors, mask), attend(*tensors, mask), **HALF)


@pytest.mark.parametrize(("inner", "outer"), list(itertools.permutations([torch.float32, torch.float64])))
def test_a_softmax_of_another_width_than_the_values(inner, outer):
    def attend(q, k, v):
        return (q @ k.mT / 4).softmax(-1, dtype=inner).to(outer) @ v

    ours, tensors = dnnc.jit(attend), operands(1, 1, 9, 600, dtype=outer, batch=1)
    torch.testing.assert_close(ours(*tensors), attend(*tensors), rtol=1e-5, atol=1e-5)
    assert schedules(ours) == ["blend"] * 2
    assert all(kernel.compile().asm["cubin"] for kernel in ours.kernels)


@pytest.mark.parametrize("size", [1e2, 1e5, 1e15])
def test_scores_of_any_size(size):
    q, k, v = operands(1, 1, 8, 256, dtype=torch.bfloat16, batch=1)
    q, k = q * size, k * size
    expected = reference(q.double(), k.double(), v.double(), scale=0.3)
    torch.testing.assert_close(ops.attention(q, k, v, scale=0.3).double(), expected, rtol=1e-2, atol=1e-2)


def test_a_first_tile_that_is_masked_ahead_of_the_scale():
    def attend(q, k, v, mask):
        return (((q @ k.mT).float() + mask) * 0.3).softmax(-1).half() @ v

    tensors, mask = operands(1, 1, 8, 256, dtype=torch.float16, batch=1), randn(256, dtype=torch.float16)
    mask[:150] = -INF
    torch.testing.assert_close(dnnc.jit(attend)(*tensors, mask), attend(*tensors, mask), **HALF)
