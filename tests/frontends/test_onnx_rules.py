"""What the node tests leave out: ONNX's own answers, older opsets, rare attributes and named dims."""

import numpy as np
import pytest
from frontends.onnx_support import assert_like_onnxruntime, call, loaded, model, normal, saved
from ml_dtypes import int4

import dnnc

f32 = np.float32


@pytest.fixture
def agrees(tmp_path):
    def check(text, *calls, opset=21, **weights):
        return assert_like_onnxruntime(saved(tmp_path, model(text, opset, **weights)), *calls)

    return check


@pytest.fixture
def answer(tmp_path):
    return lambda text, *arrays, **weights: call(loaded(saved(tmp_path, model(text, **weights))), *arrays)[0]


def test_an_even_lrn_window_reaches_ahead(answer):
    text = "(float[1, 4, 1] x) => (float y) {y = LRN<size = 2, alpha = 2.0, beta = 1.0>(x)}"
    np.testing.assert_allclose(answer(text, f32([[[1], [2], [3], [4]]])).ravel(), [1 / 6, 1 / 7, 3 / 26, 4 / 17], 1e-6)


@pytest.mark.parametrize(
    ("x", "scale", "zero", "expected"),
    [([0.5, 1.5], 1, 1, [1, 3]), ([1.55], 0.1, 0, [15]), ([3e38, -3e38], 1e-3, 0, [127, -128])],
)
@pytest.mark.parametrize("is_literal", [False, True])
def test_quantizing_divides_and_rounds_before_the_zero_point(answer, x, scale, zero, expected, is_literal):
    made = f"s = Constant<value = float {{{scale}}}>()" if is_literal else "s = Identity(w)"
    text = f"(float[N] x) => (int8[N] y) {{{made} y = QuantizeLinear(x, s, z)}}"
    assert answer(text, f32(x), w=f32(scale), z=np.int8(zero)).tolist() == expected


def test_integers_truncate_and_wrap(agrees):
    a = np.array([2**63 - 1, -(2**63) + 1, 2**53 + 1, -7, 7, 200, -(2**40) - 129, 2**31])
    b = np.array([3, 7, -2, 2, -2, 7, 1000003, -1])
    agrees(
        """(int64[N] a, int64[N] b) => (int64[N] q, int64[N] m, int32[N] i, int8[N] s, uint8[N] p, int32[N] t) {
        q = Div(a, b) m = Mod(a, b) i = Cast<to = 6>(a) s = Cast<to = 3>(a) u = Cast<to = 2>(a) p = Mul(u, u)
        f = Cast<to = 1>(b) h = Mul(f, part) t = Cast<to = 6>(h)}""",
        [a, b],
        part=f32(0.9),
    )


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (6, "t = Clip<min = -0.5>(x) y = Add<broadcast = 1>(t, x)"),
        (
            9,
            "t = Slice<starts = [1], ends = [-1], axes = [3]>(x) y = Pad<pads = [0, 0, 1, -1, 0, 0, 2, 3]>(t)",
        ),
        (9, "s = Constant<value = float[4] {1, 1, 2.0, 1.5}>() y = Upsample(x, s)"),
        (10, 's = Constant<value = float[4] {1, 1, 0.6, 1.5}>() y = Resize<mode = "linear">(x, s)'),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 1.5}>() y = Resize(x, s)"),
        (11, "t = Softmax(x) u = LogSoftmax<axis = 2>(x) v = Hardmax(x) y = Sum(t, u, v)"),
        (11, "t = ReduceSum<axes = [1]>(x) u = Squeeze<axes = [1]>(t) y = Unsqueeze<axes = [0, -1]>(u)"),
        (11, "y, z = Split<axis = 3, split = [2, 4]>(x)"),
        (21, "y = GlobalLpPool<p = 3>(x)"),
        (21, 'y = Einsum<equation = "abcd,abed,aBcd->eBc">(x, x, x)'),
        (21, 'y = Einsum<equation = "a...d,a...e">(x, x)'),
    ],
)
def test_other_forms(tmp_path, opset, nodes):
    path, x = (
        saved(tmp_path, model(f"(float[{'N' if opset > 6 else 2}, 3, 5, 6] x) => (y) {{{nodes}}}", opset)),
        normal(2, 3, 5, 6),
    )
    if opset < 7:  # onnxruntime has no such ops
        np.testing.assert_allclose(call(loaded(path), x)[0], x.clip(-0.5) + x)
    else:
        assert_like_onnxruntime(path, x)


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "])
def test_ceil_mode_at_any_length(agrees, op):
    text = f"(float[1, 2, T] x) => (y) {{y = {op}kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1>(x)}}"
    agrees(text, *(normal(1, 2, length) for length in (4, 5, 6)))


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(0, 4, 1), (-4, 2**63 - 1, 1), (1, -1, 2), (-1, 2**31 - 1, 1), (-1, -(2**63), -1), (3, 0, -2), (-2, -5, -1)],
)
def test_slices_of_a_named_dim(agrees, start, end, step):
    text = "(float[T, 2] x) => (y, n) {y = Slice(x, start, end, axis, step) n = Shape(y)}"
    agrees(text, normal(3, 2), normal(6, 2), start=[start], end=[end], axis=[0], step=[step])


def test_a_slice_that_a_call_cannot_fill_is_refused(agrees):
    text = "(float[T] x) => (y) {n = Shape(x) y = Slice(table, zero, n)}"
    function = agrees(text, normal(3), table=normal(4), zero=[0])
    with pytest.raises(dnnc.Error, match=r"cannot reshape \[4\] to \[5\]"):
        call(function, normal(5))


def test_a_size_that_is_divided_is_taken_to_be_large_and_the_call_checks_it(tmp_path):
    proto = model(
        "(float[T] x) => (y) {n = Shape(x) less = Sub(n, five) half = Div(less, two) y = Slice(x, zero, half)}",
        five=[5],
        two=[2],
        zero=[0],
    )
    function, short = assert_like_onnxruntime(saved(tmp_path, proto), normal(5), normal(10)), normal(2)
    with pytest.raises(dnnc.Error, match=r"Slice node 'y' is taken only where T - 5 >= 0"):
        call(dnnc.compile(dnnc.load(tmp_path / "model.onnx")), short)
    assert function.function.dim_names == ["T"]
    np.testing.assert_array_equal(dnnc.onnx.Backend.run_model(proto, short).y, short[:-1])


def test_a_branch_on_a_size_does_not_fix_that_size(tmp_path):
    squeezed, kept = "a () => (p) {p = Squeeze(x, zero)}", "b () => (q) {q = Identity(x)}"
    nodes = f"n = Shape<end = 1>(x)  c = Equal(n, one)  y = If<then_branch = {squeezed}, else_branch = {kept}>(c)"
    proto = model(f"(float[B, 3] x) => (y) {{{nodes}}}", zero=[0], one=[1])
    assert_like_onnxruntime(saved(tmp_path, proto), normal(2, 3), normal(5, 3))
    prepared = dnnc.onnx.Backend.prepare(proto)
    assert [prepared.run(normal(batch, 3)).y.shape for batch in (1, 2)] == [(3,), (2, 3)]


def test_functions_without_a_primitive_keep_their_digits(tmp_path):
    ops = {"Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh}
    ops |= {"Atan": np.arctan, "Asin": np.arcsin, "Acos": np.arccos, "Tan": np.tan}
    text = f"(float[N] x) => ({', '.join(ops)}) {{{' '.join(f'{op} = {op}(x)' for op in ops)}}}"
    sizes = f32([0, 1e-20, 1e-4, 0.3, 0.9999, 1, 1.0001, 1.5, 89, 1e12, 1e30, np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        for got, (op, function) in zip(call(loaded(saved(tmp_path, model(text))), x), ops.items(), strict=True):
            np.testing.assert_allclose(got, function(x.astype(float)).astype(f32), 1e-5, err_msg=op)


def test_top_k_and_scatters_with_ties(agrees):
    agrees(
        """(float[N, 6] x) => (v, i, s, last) {v, i = TopK(x, k) s = ScatterElements<axis = 1>(x, i, v)
        last = ScatterND(x, rows, new)}""",
        f32([[1, 3, -np.inf, 3, -np.inf, -np.inf], [0, 0, 5, 0, 0, 0]]),
        k=[5],
        rows=[[-1, 2], [0, 1]],
        new=f32([7, 8]),
    )


def test_samples_between_elements_in_batches_and_groups(agrees):
    boxes = f32([[0.5, 1, 4, 3.5], [-3, 2, 2, 9], [1, 1, 1.2, 1.1]])
    text = (
        "(float[N, 4, 5, 6] x) => (y) {y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2>(x, r, i)}"
    )
    agrees(text, x := normal(2, 4, 5, 6), r=boxes, i=[1, 0, 1])
    node = "DeformConv<group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 0, 1]>(x, w, o, b, m)"
    weights = {"w": normal(6, 2, 2, 3), "o": normal(2, 24, 3, 5), "b": normal(6), "m": normal(2, 12, 3, 5)}
    agrees(f"(float[2, 4, 5, 6] x) => (y) {{y = {node}}}", x, **weights)


def test_a_spectrogram_of_any_length(agrees):
    text, window = "(float[B, T, P] x) => (y) {y = STFT<onesided = 0>(x, step, window)}", normal(6)
    function = agrees(text, normal(2, 13, 1), normal(1, 6, 1), step=3, window=window)
    (y,) = call(function, x := normal(1, 6, 2))  # onnxruntime reads a complex signal wrongly
    np.testing.assert_allclose(y[0, 0] @ [1, 1j], np.fft.fft(x[0] @ [1, 1j] * window), atol=1e-5)


def test_shape_arithmetic_leaves_no_statements(agrees):
    function = agrees(
        """(float[B, 6, S] x) => (y) {
        s = Shape(x) b, c, n = Split<num_outputs = 3>(s) half = Div(c, two) rows = Mul(b, half)
        wanted = Concat<axis = 0>(rows, rest) y = Reshape(x, wanted)}""",
        normal(2, 6, 3),
        two=[2],
        rest=[-1],
    )
    assert str(function.function).splitlines()[1:-2] == ["  %y = reshape(%x, shape = [(B * 3), (S * 2)])"]
    assert not function.function.module.weights


def test_dims_that_must_agree_get_one_name(agrees):
    text = "(float[?, 3] a, float[?, ?] b, float[n, 1] c) => (y) {s = Add(a, b) y = Concat<axis = 1>(s, c)}"
    function = agrees(text, [normal(2, 3), normal(2, 3), normal(2, 1)])
    assert [p.type.dims for p in function.parameters] == [("a_0", 3), ("a_0", 3), ("a_0", 1)]


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, ""),
        ("RNN", 1, ', activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3], clip = 0.8'),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("GRU", 3, ', activations = ["Sigmoid", "Softsign", "Sigmoid", "Relu"]'),
        ("GRU", 3, ", linear_before_reset = 1, clip = 0.7"),
        ("LSTM", 4, ""),
        ("LSTM", 4, ", input_forget = 1, clip = 0.9"),
        ("LSTM", 4, ', activations = ["HardSigmoid", "Tanh", "ScaledTanh", "Sigmoid", "Elu", "Affine"], '
                    "activation_alpha = [0.2, 0.9, 1.1, 0.5], activation_beta = [0.4, 0.7, 0.1]"),
    ],
)  # fmt: skip
def test_recurrent_layers_with_lengths(agrees, op, gates, attributes):
    more = {"c0": normal(2, 3, 4), "p": normal(2, 12)} if op == "LSTM" else {}
    results, operands = "y, h" + ", c" * bool(more), ", ".join(["x, w, r, b, n, h0", *more])
    node = f'{results} = {op}<hidden_size = 4, direction = "bidirectional"{attributes}>({operands})'
    weights = {"w": normal(2, 4 * gates, 5) / 2, "r": normal(2, 4 * gates, 4) / 2, "b": normal(2, 8 * gates)} | more
    text = f"(float[T, 3, 5] x, int32[3] n) => ({results}) {{{node}}}"
    agrees(text, [normal(3, 3, 5), np.int32([3, 0, 2])], h0=normal(2, 3, 4), **weights)


def test_scan_is_a_cell_that_sees_outer_values(agrees):
    function = agrees(
        """(float[B, T, 4] x, float[B, 4] h0) => (h, y) {
        gain = Sigmoid(g)
        h, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = step (float[B, 4] old, float[B, 4] x_t) => (float[B, 4] new, float[B, 4] out) {
                m = MatMul(old, w) s = Add(m, x_t) new = Tanh(s) size = Shape(new) same = Reshape(new, size)
                out = Mul(same, gain)}>(h0, x)}""",
        [normal(2, 3, 4), normal(2, 4)],
        w=normal(4, 4),
        g=normal(4),
    )
    assert function.function.callees() == ["cell0"]


def test_a_branch_on_data_and_a_local_function(agrees):
    agrees(
        """(float[N] x) => (y) {
        s = ReduceSum<keepdims = 0>(x) up = Greater(s, zero)
        y = If(up) <then_branch = a () => (float[N] t) {t = local.Leak<slope = 0.5>(x)},
                    else_branch = b () => (float[N] t) {t = Neg(x)}>}
        <domain: "local", opset_import: ["": 21]> Leak<slope>(v) => (w) {w = LeakyRelu<alpha: float = @slope>(v)}""",
        f32([3, -1]),
        f32([-3, 1, 1]),
        zero=f32(0),
    )


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(len(shape)).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def test_a_quantized_graph_multiplies_integers(agrees):
    function = agrees(
        """(float[N, 4, 5, 5] x) => (y) {
        q = QuantizeLinear(x, xs, xz) a = DequantizeLinear(q, xs, xz) b = DequantizeLinear<axis = 0>(w, ws)
        bias = DequantizeLinear<axis = 0>(sums, ws) c = Conv<pads = [1, 1, 1, 1]>(a, b, bias)
        y = QuantizeLinear(c, ys, xz)}""",
        normal(2, 4, 5, 5),
        xs=f32(0.02),
        xz=np.uint8(120),
        ys=f32(0.1),
        sums=np.int32([5, -70, 30]),
        w=codes(np.int8, 3, 4, 3, 3),
        ws=f32([0.01, 0.003, 0.007]),
    )
    assert any("tl.int32" in kernel.source and "dot" in kernel.source for kernel in function.kernels)


def test_products_of_integers_are_exact_past_f32(agrees):
    text = "(uint8[2, 2000] a) => (y) {y = MatMulInteger(a, b, az, bz)}"
    agrees(
        text, codes(np.uint8, 2, 2000) | 192, b=codes(np.uint8, 2000, 3) | 192, az=np.uint8(3), bz=np.uint8([1, 0, 9])
    )


@pytest.mark.parametrize("columns", [4, 3])
def test_4_bit_weights_in_blocks_with_a_short_last_one(tmp_path, columns):
    text = "(float[2, 40] x) => (y) {d = DequantizeLinear<axis = 0, block_size = 16>(w, s, z) y = MatMul(x, d)}"
    w, z = ((codes(np.int8, rows, columns) >> 4).astype(int4) for rows in (40, 3))
    function = assert_like_onnxruntime(saved(tmp_path, model(text, w=w, z=z, s=normal(3, columns))), normal(2, 40))
    assert function.function.module.weights["w"].numel() == (80 if columns == 4 else 120)
