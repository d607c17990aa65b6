"""Each primitive, defined once over the core ops. Importing a file here registers its primitives."""

from dnnc.primitives import (
    attention,
    binary,
    conv,
    eltwise,
    joining,
    lrn,
    matmul,
    norms,
    pool,
    randomness,
    reduction,
    reorder,
    resample,
    rnn,
    scan,
    softmax,
    views,
)
from dnnc.primitives.registry import PRIMITIVES

__all__ = [
    "PRIMITIVES",
    "attention",
    "binary",
    "conv",
    "eltwise",
    "joining",
    "lrn",
    "matmul",
    "norms",
    "pool",
    "randomness",
    "reduction",
    "reorder",
    "resample",
    "rnn",
    "scan",
    "softmax",
    "views",
]
