"""ONNX's own node tests: all of some ops, and one of each other op. benchmarks/onnx_nodes.py runs the rest."""

import random
import re
import runpy
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from support import ROOT

import dnnc
from dnnc.frontends.onnx.rules import RULES

script = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/onnx_nodes.py"))
CASES = [case for case in script.cases() if len(case.model.graph.node) == 1 and "expanded" not in case.name]
IN_FULL = r"Softmax|LogSoftmax|LRN|Reduce.*|QuantizeLinear|DequantizeLinear|RNN|GRU|LSTM"


def chosen():
    by_op = defaultdict(list)
    for case in CASES:
        if not script.obstacle(case):
            by_op[case.model.graph.node[0].op_type].append(case)
    for op, cases in by_op.items():
        yield from cases if re.fullmatch(IN_FULL, op) else [random.Random(op).choice(cases)]


@pytest.mark.parametrize("case", list(chosen()), ids=lambda case: case.name)
def test_node(case):
    script.check(case)


def test_the_reference_misses_the_f16_attention_too_once_its_softmax_is_exact():
    class Softmax(OpRun):
        def _run(self, x, axis):
            return (torch.tensor(x).double().softmax(axis).numpy().astype(x.dtype),)

    (case,) = (case for case in script.cases() if case.name == "test_attention_4d_causal_fp16_expanded")
    ((inputs, (expected,)),) = case.data_sets
    feed = dict(zip("QKV", inputs, strict=True))
    (exact,) = ReferenceEvaluator(case.model, new_ops=[Softmax]).run(None, feed)
    assert (~np.isclose(exact.astype(float), expected, case.rtol, case.atol)).sum() == 2
    np.testing.assert_array_max_ulp(dnnc.onnx.Backend.run_model(case.model, feed)[0], exact, 1)


def test_the_docs_list_the_ops():
    table = (ROOT / "docs/onnx.md").read_text().partition("## Ops")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| [a-z ,]+ \| ([A-Z].*) \|$", table, re.MULTILINE)
    assert sorted(" ".join(rows).split()) == sorted(RULES)
