"""The table from benchdnn's drivers to dnnc's primitives. Each entry writes the function of one problem."""

from __future__ import annotations

from collections.abc import Callable

from dnnc.errors import Error, located, unknown
from dnnc.frontends.benchdnn.attributes import read_permissions
from dnnc.frontends.benchdnn.drivers import copies, elementwise, norms, products, recurrent, reductions, windows
from dnnc.frontends.benchdnn.problem import Problem
from dnnc.frontends.benchdnn.writer import Replay, Writer

DRIVERS: dict[str, Callable[[Writer], None]] = {
    **{"conv": products.conv, "deconv": products.conv, "ip": products.ip, "matmul": products.matmul},
    **{"eltwise": elementwise.eltwise, "binary": elementwise.binary, "prelu": elementwise.prelu},
    **{"reorder": copies.reorder, "concat": copies.concat, "sum": copies.sum_, "shuffle": copies.shuffle},
    **{"pool": windows.pool, "lrn": windows.lrn, "resampling": windows.resampling},
    **{"bnorm": norms.bnorm, "gnorm": norms.gnorm, "lnorm": norms.lnorm},
    **{"softmax": reductions.softmax, "reduction": reductions.reduction, "rnn": recurrent.rnn},
}


def require_driver(name: str) -> str:
    if name not in DRIVERS:
        raise Error(f"dnnc cannot honour this primitive: {unknown('driver', name, DRIVERS).message}")
    return name


def translate(problem: Problem) -> Replay:
    with located(problem.location):
        writer = Writer(problem)
        read_permissions(writer)
        DRIVERS[require_driver(problem.driver)](writer)
        return writer.finish()
