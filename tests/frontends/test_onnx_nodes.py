"""ONNX's own node tests: all of some ops, and one of each other op. benchmarks/onnx_nodes.py runs the rest."""

import random
import re
import runpy
from collections import defaultdict
from types import SimpleNamespace

import pytest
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


@pytest.mark.parametrize("cause", script.REFUSED)
def test_what_is_not_passed_is_refused(cause):
    cases = [case for case in CASES if script.obstacle(case) == cause]
    assert cases
    for case in cases:
        with pytest.raises(dnnc.Error, match=r"only for inference|always saturates"):
            script.check(case)


def test_the_docs_list_the_ops():
    table = (ROOT / "docs/onnx.md").read_text().partition("## Ops")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| [a-z ,]+ \| ([A-Z].*) \|$", table, re.MULTILINE)
    assert sorted(" ".join(rows).split()) == sorted(RULES)
