"""Casts that overflow, and dropout's draws."""

import numpy as np
import pytest
from frontends.onnx_support import call, loaded, model, normal, saved
from ml_dtypes import float8_e4m3fn, float8_e5m2

from dnnc.onnx import Backend


@pytest.mark.parametrize("node", ["Cast<to = 19, saturate = 0>(x)", "QuantizeLinear<saturate = 0>(x, one, zero)"])
def test_f16_overflows_into_f8_e5m2_as_in_numpy(node):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[x.view(np.uint16) % 64 < 2]
    text = f"(float16[N] x) => (float8e5m2[N] y, float[N] back) {{y = {node}  back = Cast<to = 1>(y)}}"
    y, back = Backend.run_model(model(text, one=np.float16(1), zero=float8_e5m2(0)), [x])
    expected = x.astype(float8_e5m2)
    np.testing.assert_array_equal(back, expected.astype(np.float32))
    np.testing.assert_array_equal(y.view(np.uint8)[x == x], expected.view(np.uint8)[x == x])


def test_f8_e4m3_overflows_to_nan():
    x = np.float32([448, 464, 465, -1e9, np.inf])
    (y,) = Backend.run_model(model("(float[5] x) => (float8e4m3fn[5] y) {y = Cast<to = 17, saturate = 0>(x)}"), [x])
    np.testing.assert_array_equal(y.astype(np.float32), x.astype(float8_e4m3fn).astype(np.float32))


def dropouts(attribute=""):
    nodes = f"y, mask = Dropout{attribute}(x, ratio, training)  z = Dropout{attribute}(x, , training)"
    return model(f"(float[N] x, float ratio, bool training) => (float[N] y, bool[N] mask, float[N] z) {{{nodes}}}")


def test_dropout_in_training_takes_a_seed(tmp_path):
    function, x = loaded(saved(tmp_path, dropouts())), normal(4000)
    assert function.parameters[-1].name.text == "seed"
    y, mask, z = call(function, x, np.float32(0.25), True, 7)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    assert [mask.mean(), (z != 0).mean(), (z[~mask] != 0).mean()] == pytest.approx([0.75, 0.5, 0.5], abs=0.07)
    assert (call(function, x, np.float32(0.25), True, 7)[1] == mask).all()
    assert (call(function, x, np.float32(0.25), True, 8)[1] != mask).any()
    y, mask, z = call(function, x, np.float32(0.25), False, 7)
    assert mask.all()
    np.testing.assert_array_equal([y, z], [x, x])


def test_the_backend_draws_anew_at_each_run_and_repeats_a_stated_seed():
    def masks(attribute):
        prepared = Backend.prepare(dropouts(attribute))
        return [prepared.run([normal(99), np.float32(0.5), True])["mask"].tobytes() for _ in range(2)]

    assert (seeded := masks("<seed = 3>")) == masks("<seed = 3>")
    assert len({*seeded, *masks("<seed = 4>"), *masks(""), *masks("")}) == 8


def test_dropout_in_a_scan_draws_at_each_step(tmp_path):
    body = "step (float[1, 64] row) => (float[1, 64] kept) {kept = Dropout(row, , on)}"
    text = f"(float[2, 1, 64] seed) => (float[2, 1, 64] y) {{y = Scan<num_scan_inputs = 1, body = {body}>(seed)}}"
    (y,) = call(loaded(saved(tmp_path, model(text, on=True))), np.ones((2, 1, 64), np.float32), 1)
    assert set(y.flat) == {0, 2}
    assert (y[0] != y[1]).any()
