"""oneDNN's eltwise and binary algorithms, which are both primitives and post-ops."""

from __future__ import annotations

from dnnc.errors import Error, unknown
from dnnc.frontends.benchdnn.writer import op
from dnnc.primitives import PRIMITIVES

BINARY = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "select")
FROM_THE_RESULT = ("clip_v2_dst", "elu_dst", "exp_dst", "logistic_dst", "relu_dst", "sqrt_dst", "tanh_dst")
"""Their backward passes read the result in place of the source."""
ELTWISE = (
    *("abs", "clip", "clip_v2", "elu", "exp", "gelu_erf", "gelu_tanh", "hardsigmoid", "hardswish", "linear", "log"),
    *("logistic", "mish", "pow", "relu", "round", "soft_relu", "sqrt", "square", "swish", "tanh", *FROM_THE_RESULT),
)


def short_name(name: str) -> str:
    """benchdnn's, from the one in logs."""
    return name.lower().removeprefix("eltwise_").removeprefix("binary_").replace("_use_dst_for_bwd", "_dst")


def require(name: str, known: tuple[str, ...]) -> str:
    if short_name(name) not in known:
        raise Error(f"dnnc cannot honour this algorithm: {unknown('algorithm', name, known).message}")
    return short_name(name)


def eltwise_call(algorithm: str, alpha: float, beta: float, *operands: str) -> str:
    name = algorithm.removesuffix("_dst").removesuffix("_v2")
    taken = PRIMITIVES[name].signature.parameters
    return op(name, *operands, **{key: x for key, x in (("alpha", alpha), ("beta", beta)) if key in taken})
