"""Each form of each schedule, with the tiles that a GPU gets: run, and compiled for two GPUs with none present."""

import random
from dataclasses import replace

import pytest
import torch
from support import DEVICE, INF, assert_same, check, compiled, inputs_for, kernels_for, randn
from triton.tools.disasm import get_sass

import dnnc
from dnnc import ops
from dnnc.lowering.target import Target

LRN = "size = 5, alpha = 0.1, beta = 0.75, k = 2"
SOFTMAX = "%y = softmax(%x, axis = 1)"
NORMALISE = """%mean = reduce(%x, kind = mean, axes = [1]) : f32 %centred = sub(%x, %mean) : f32
  %spread = reduce(%centred, kind = norm_lp_sum, axes = [1]) %y = div(%centred, %spread)"""


def reduce(kind, *axes):
    return f"%y = reduce(%x, kind = {kind}, axes = {list(axes)})"


def form(config):
    if config.schedule in ("row", "column"):
        return config.schedule + (" lagged" if config.lag else " split" if config.pieces > 1 else "")
    return config.schedule + " tiled" * (len(config.lanes) == 3) + " unrolled" * any(n > 1 for n in config.unroll)


CASES = [
    ("pointwise", "f16[B, 37, 8]", "%y = gelu_tanh(%x) : bf16"),
    ("pointwise", "f32[B, 70, 9]", "%y = reorder(%x) : f8_e4m3 "),
    ("pointwise", "f8_e5m2[B, 40]", "%y = reorder(%x) : s64"),
    ("pointwise tiled", "f32[B, 70, 45]", "%y = quantize(%x, 0.02) : s8{acb}"),
    ("pointwise tiled", "f32[B, 19, 50]", "%y = reorder(%x) : bf16{nCw16c}"),
    ("pointwise unrolled", "u8[B, 3, 64]{nwc}", "%y = dequantize(%x, 0.1, 3) : f16{ncw}"),
    ("pointwise unrolled", "s4[B, 64]", "%y = dequantize(%x, 0.1) : bf16"),
    ("window", "f32[B, 9, 11]", f"%y = lrn(%x, {LRN})"),
    ("window unrolled", "f16[B, 21, 25]", f"%y = lrn_backward(%x, %x, {LRN})"),
    ("window unrolled", "f16[B, 32, 5]{nwc}", f"%y = lrn_backward(%x, %x, {LRN})"),
    ("window unrolled", "f32[B, 2, 9, 8]", f"%y = lrn(%x, {LRN}, region = within_channel, window = [3, 3])"),
    ("row", "f16[B, 384]", SOFTMAX),
    ("row", "bf16[B, 1031]", SOFTMAX),
    ("row", "f32[B, 3000]", NORMALISE),
    ("row", "s8[B, 5, 700]", reduce("max", 0, 2)),
    ("row split", "f16[B, 2, 1001]", reduce("argmax", 0, 2)),
    ("column", "f16[B, 9, 245]", SOFTMAX),
    ("row", "f64[B, 5]", reduce("mul", 1)),
    ("staged", "f16[B, 50, 49]", "%y = softmax(%x, axis = 2)"),
    ("staged", "f32[B, 33, 5]", reduce("argmin", 2)),
    ("row split", "f32[B, 9001]", NORMALISE),
    ("row split", "f16[B, 8200]", reduce("argmax", 0, 1)),
    ("row lagged", "bf16[B, 20011]", "%y = log_softmax(%x, axis = 1)"),
    ("row lagged", "f32[B, 16400]", "%y = softmax_backward(%x, %x, axis = 1)"),
    ("column", "f16[B, 21, 64]", SOFTMAX),
    ("column", "f32[B, 300, 19]", NORMALISE),
    ("column split", "f32[B, 2100, 12]", SOFTMAX),
    ("column split", "u8[B, 2100, 7]", reduce("sum", 0, 1) + " : s32"),
]


def of_form(name, legal):
    """With a short lag, so that few blocks are idle and the waits are real."""
    return [replace(config, lag=min(config.lag, 2)) for config in legal if form(config) == name]


@pytest.mark.parametrize(("name", "tensor", "body"), CASES)
@pytest.mark.parametrize("draw", range(4))
def test_gives_the_right_result(name, tensor, body, draw, choose):
    choose(lambda legal: random.Random(draw).choice(of_form(name, legal)[: None if draw else 1]))
    function = compiled(f"%x: {tensor}", body)
    check(function, B=3)
    assert form(function.kernels[0].config) == name


@pytest.mark.parametrize(("name", "tensor", "body"), CASES)
@pytest.mark.parametrize("capability", [80, 90])
def test_compiles(name, tensor, body, capability, choose):
    choose(lambda legal: of_form(name, legal)[0])
    for kernel in kernels_for(compiled(f"%x: {tensor}", body), capability, B=3):
        assert f".target sm_{capability}" in kernel.compile().asm["ptx"]


@pytest.mark.parametrize(("shape", "is_kept"), [([999, 1024], True), ([1024, 999], True), ([1024, 1008], False)])
def test_a_transpose_keeps_only_sectors_that_tiles_share_in_the_cache(shape, is_kept):
    (kernel,) = kernels_for(compiled(f"%x: f16{shape}", "%y = reorder(%x) : {ba}"), 90)
    assert ("evict_last" in kernel.source) == is_kept


@pytest.mark.parametrize("shape", [[20, 9], [24, 11], [64, 64]])
def test_narrow_integer_arithmetic_is_not_left_packed_for_the_assembler(shape):
    function = compiled(f"%x: u8{shape}", "%y = sub(%x, 7) |> mul(0.25) : f16")
    (kernel,) = kernels_for(function, 90)
    binary = kernel.compile()
    assert "<2 x i16>" in binary.asm["llir"]
    assert "16x2" not in get_sass(binary.asm["cubin"])
    check(function)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("hidden", "is_shared", "is_streamed"), [(32, False, False), (392, True, False), (4096, True, True)]
)
def test_a_recurrence_and_its_input_product_compile_to_tensor_cores(capability, hidden, is_shared, is_streamed):
    weights = f"f16[1, 1, {hidden}, 4, {hidden}]"
    function = compiled(f"%x: f16[T, N, {hidden}], %w: {weights}, %r: {weights}", "%y = lstm(%x, %w, %r)")
    kernels = [
        kernel for kernel in kernels_for(function, capability, T=100, N=32) if kernel.config.schedule != "pointwise"
    ]
    assert [kernel.config.schedule for kernel in kernels] == ["contraction", "recurrence"]
    assert (kernels[1].config.pieces > 1, kernels[1].config.stages > 0) == (is_shared, is_streamed)
    for binary in (kernel.compile() for kernel in kernels):
        assert "mma" in binary.asm["ptx"]
        assert binary.shared_bytes <= Target().shared_bytes


@pytest.mark.parametrize(
    ("dtype", "is_wanted", "instruction"),
    [
        ("bf16", lambda config: config.cluster == config.split == 4, "st.async"),
        ("f32", lambda config: config.cluster == 1 < config.split < config.pieces, "ld.relaxed.gpu"),
        ("f16", lambda config: config.warpgroups, "wgmma.mma_async"),
    ],
)
def test_resident_recurrences_compile(dtype, is_wanted, instruction, choose):
    choose(lambda legal: next(filter(is_wanted, legal), legal[0]))
    weights = f"{dtype}[1, 2, 100, 3, 100]"
    body = "%y = gru(%x, %w, %r, direction = bidirectional_sum, fpmath = tf32)"
    kernels = kernels_for(compiled(f"%x: {dtype}[T, N, 100], %w: {weights}, %r: {weights}", body), 90, T=9, N=32)
    (kernel,) = (kernel for kernel in kernels if kernel.config.schedule == "recurrence")
    assert instruction in kernel.compile().asm["ptx"]
    assert kernel.layout.shared_bytes <= Target().shared_bytes


def moving_average(dtype, width):
    step = f"{dtype}[N, {width}]"
    text = f"""
    func @cell(%x: {step}, %h: {step}) {{
      %share = logistic(%x)  %next = sub(%x, %h) |> mul(%share) |> add(%h)
      return %next
    }}
    func @main(%xs: {dtype}[T, N, {width}], %h0: {step}) {{
      %ys, %h = scan(@cell, inputs = [%xs], state = [%h0])
      return %ys, %h
    }}"""
    return dnnc.compile(dnnc.parse(text))


@pytest.mark.parametrize(("steps", "schedule"), [(4, "recurrence"), (256, "parallel_scan"), (16384, "parallel_scan")])
def test_an_affine_scan_is_parallel_unless_it_is_short(steps, schedule):
    (kernel,) = kernels_for(moving_average("f16", 512), 90, T=steps, N=1)
    assert kernel.config.schedule == schedule


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "steps"), [(90, "f16", 1024, 16384), (80, "f64", 7, 99999), (80, "bf16", 64, 100)]
)
def test_a_parallel_scan_compiles(capability, dtype, width, steps):
    (kernel,) = kernels_for(moving_average(dtype, width), capability, T=steps, N=3)
    assert kernel.config.schedule == "parallel_scan"
    assembly = kernel.compile().asm
    assert f".target sm_{capability}" in assembly["ptx"]
    assert width % 2 or "convert_layout" not in assembly["ttgir"]


@pytest.mark.parametrize(
    ("tensor", "body"),
    [
        ("f16[B, 1001]", "%y = relu(%x)"),
        ("f16[B, 1024]", SOFTMAX),
        ("f16[B, 49]", SOFTMAX),
        ("bf16[B, 50257]", SOFTMAX),
        ("f16[B, 64, 9]{nwc}", f"%y = lrn(%x, {LRN})"),
    ],
)
def test_large_calls_move_whole_vectors(tensor, body):
    (kernel,) = kernels_for(compiled(f"%x: {tensor}", body), 90, B=40001)
    assembly = kernel.compile().asm["ptx"].splitlines()
    assert all(any(access in line and ".v4.b32" in line for line in assembly) for access in ("ld.global", "st.global"))


@pytest.mark.parametrize("shape", [(1, 2**20 + 5), (2**20 // 49 + 3, 49)])
def test_the_last_block_of_a_large_odd_tensor(shape, choose):
    choose(lambda legal: max((c for c in legal if form(c) in ("pointwise", "staged")), key=lambda c: c.lanes[0]))
    x = randn(*shape)
    function = compiled("%x: f32[A, B]", SOFTMAX if shape[1] == 49 else "%y = abs(%x)")
    check(function, x)
    assert "else:" in function.kernels[0].source


@pytest.mark.parametrize("name", ["row", "row split", "row lagged"])
def test_long_rows_with_masked_pieces(name, choose):
    choose(lambda legal: of_form(name, legal)[0])
    x = torch.cat([torch.full([70000], -INF), torch.zeros(2)]).to(DEVICE)
    assert_same(ops.softmax(x, 0), [0] * 70000 + [0.5, 0.5])
    torch.testing.assert_close(ops.softmax(x.new_zeros(65537), 0), x.new_full([65537], 1 / 65537), rtol=1e-6, atol=0)
    assert form(ops.softmax.kernels[0].config) == name


def test_the_address_span_decides_the_index_width():
    rows = torch.empty(0, dtype=torch.int8, device=DEVICE).set_(
        torch.UntypedStorage(2**31 + 2, device=DEVICE), 0, (3, 2), (2**30, 1)
    )
    rows.copy_(torch.tensor([[0, 0], [0, 0], [1, 2]]))
    assert_same(ops.reduce(rows, "sum", 1), [[0], [0], [3]])
    assert "tl.int64" in ops.reduce.kernels[0].source.split("tl.load")[0]
    ops.reduce(rows.contiguous(), "sum", 1)
    assert "tl.int64" not in ops.reduce.kernels[0].source.split("tl.load")[0]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(512, 131072), (600, 50257), (3, 2**21)])
@pytest.mark.parametrize("megabytes", [0, 4])
def test_lagged_rows_wait_for_their_pieces(shape, megabytes, choose):
    choose(lambda legal: next(replace(c, lag=1 + (megabytes << 7)) for c in legal if c.lag and c.warps == 4))
    function = compiled(f"%x: bf16{list(shape)}", SOFTMAX)
    (x,) = inputs_for(function)
    first = check(function, x)
    assert all(torch.equal(function(x), first) for _ in range(30))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tensor", "body"),
    [
        ("f32[70000, 3, 5]", SOFTMAX),
        ("f16[3, 1048577]", reduce("mean", 1)),
        ("f16[1048577, 3]", reduce("logsumexp", 0)),
        ("f16[3001, 2999]", "%y = reorder(%x) : {ba}"),
    ],
)
def test_large_odd_shapes(tensor, body):
    check(compiled(f"%x: {tensor}", body))


@pytest.mark.gpu
def test_more_than_four_billion_elements():
    x = torch.zeros(4100, 2**20, dtype=torch.int8, device=DEVICE)
    x[-1, -1] = 100
    assert ops.reduce(x, "argmax", [0, 1]).item() == x.numel() - 1
    assert ops.reorder(x, layout="ba")[-2:, -1].tolist() == [0, 100]
    assert ops.softmax(x, 1)[-2:, -1].tolist() == [0, 1]
