import ast
import json

import pytest
from support import check, compiled

import dnnc


@pytest.mark.parametrize("name", ["tl", "def", "0", "x);import os#", "a\nb", "é", "maximum", "block", "range", "_"])
def test_any_name_stays_a_name(name):
    quoted = json.dumps(name)
    text = f"func @{quoted}(%{quoted}: f32[tl, lambda]) {{ %y = softmax(%{quoted}, axis = 1) return %y }}"
    function = dnnc.compile(dnnc.parse(text))
    check(function, **{"tl": 3, "lambda": 5})
    kinds = [type(node).__name__ for node in ast.parse(function.kernels[0].source).body]
    assert kinds == ["Import", "Import", "ImportFrom", "FunctionDef"]
    function.kernels[0].compile()


def test_variables_are_named_after_their_values():
    function = compiled("%logits: f16[4, 8]", "%scaled = mul(%logits, 0.3) : f32 %y = tanh(%scaled)")
    check(function)
    assert "logits = tl.load(logits_ptr" in function.kernels[0].source
    assert "scaled = logits_f32 * 0.3" in function.kernels[0].source


@pytest.mark.parametrize("number", ["1e-45", "-3e38", "1e39", "-inf", "nan", "-0.0", "3000000000", "0.1"])
@pytest.mark.parametrize("dtype", ["f32", "f64", "s32"])
def test_literals_keep_their_type(number, dtype):
    body = f"%a = max(%x, {number}) %b = select(%x, {number}, %a) %c = broadcast({number}, shape = [5]) : {dtype}"
    function = compiled(f"%x: {dtype}[5]", body, "%a, %b, %c")
    check(function)
    for kernel in function.kernels:
        kernel.compile()
