"""Runs ONNX's own node tests through `dnnc.onnx.Backend`, on the GPU if there is one, and counts them.

python benchmarks/onnx_nodes.py [PATTERN]    # a regular expression for the tests' names
"""

import re
import sys
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import dnnc
from dnnc.frontends.onnx.models import missing_ops, missing_types

REFUSED = {
    "Dropout in training, whose expected values are NumPy's draws": r"test_training_dropout(_default)?(_mask)?$",
    "a cast to f8_e5m2 that does not saturate": r"_no_saturate_.*_to_FLOAT8E5M2(_expanded)?$",
}
MISSED = {"rounding to f16 after each node ends two places off": "test_attention_4d_causal_fp16_expanded"}


def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def obstacle(case):
    """Why it cannot pass, if that is known."""
    if missing_ops(case.model.graph):
        return "an op that dnnc lacks"
    if missing_types(case.model.graph):
        return "a type that dnnc lacks"
    return next((cause for cause, names in (REFUSED | MISSED).items() if re.search(names, case.name)), None)


def check(case):
    """As `onnx.backend.test` does, with its comparison and the case's tolerances."""
    prepared = dnnc.onnx.Backend.prepare(case.model)
    for data_set in case.data_sets:
        inputs, expected = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in arrays]
            for arrays in data_set
        )
        Runner.assert_similar_outputs(expected, prepared.run(inputs), rtol=case.rtol, atol=case.atol)


def main(pattern=""):
    outcomes, by_op, lacking = Counter(), defaultdict(Counter), set()
    for case in (case for case in cases() if re.search(pattern, case.name)):
        lacking.update(missing_ops(case.model.graph))
        if not (outcome := obstacle(case)):
            try:
                outcome = check(case) or "passed"
            except Exception as error:
                outcome = "FAILED"
                print(f"FAILED {case.name}: {type(error).__name__} {' '.join(str(error).split())[:300]}", flush=True)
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
