"""Runs ONNX's own node tests through `dnnc.onnx.Backend`, on the GPU if there is one, and counts them.

python benchmarks/onnx_nodes.py [PATTERN]    # a regular expression for the tests' names
"""

import functools
import gc
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import dnnc
from dnnc.frontends.onnx.models import missing_ops, missing_types

OUT_OF_REACH = {
    "Dropout in training, whose expected values are NumPy's draws": r"test_training_dropout(_default)?(_mask)?$",
    "an f16 softmax that is rounded once misses the expected values": "test_attention_4d_causal_fp16_expanded",
}


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def obstacle(case):
    """Why it cannot pass, if that is known."""
    if missing_ops(case.model.graph):
        return "an op that dnnc lacks"
    if missing_types(case.model.graph):
        return "a type that dnnc lacks"
    return next((cause for cause, names in OUT_OF_REACH.items() if re.search(names, case.name)), None)


def check(case):
    """As `onnx.backend.test` does, with its comparison and the case's tolerances."""
    prepared = dnnc.onnx.Backend.prepare(case.model)
    for data_set in case.data_sets:
        inputs, expected = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in arrays]
            for arrays in data_set
        )
        Runner.assert_similar_outputs(expected, prepared.run(inputs), rtol=case.rtol, atol=case.atol)


def outcome_of(number):
    try:
        return obstacle(case := cases()[number]) or check(case) or "passed"
    except Exception as error:
        print(f"FAILED {case.name}: {type(error).__name__} {' '.join(str(error).split())[:300]}", flush=True)
        return "FAILED"


def main(pattern=""):
    outcomes, by_op, lacking = Counter(), defaultdict(Counter), set()
    chosen = {number: case for number, case in enumerate(cases()) if re.search(pattern, case.name)}
    # The workers are forked before anything here touches the GPU.
    torch.set_num_threads(1)
    gc.freeze()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        found = list(pool.map(outcome_of, chosen))
    for case, outcome in zip(chosen.values(), found, strict=True):
        lacking.update(missing_ops(case.model.graph))
        outcomes[outcome] += 1
        if len(nodes := case.model.graph.node) == 1 and "lacks" not in outcome:
            by_op[nodes[0].op_type][outcome] += 1
    print(", ".join(f"{op} {counts['passed']}/{counts.total()}" for op, counts in sorted(by_op.items())))
    print(f"lacking: {', '.join(sorted(lacking))}\nonnx {onnx.__version__}: {outcomes.total()} tests")
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
