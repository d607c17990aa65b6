"""Checks a compiled function's results against float64."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dnnc.api.arguments import bind_dims
from dnnc.api.compiled import Compiled
from dnnc.ir.graph import Dot, Scan, topological
from dnnc.ir.scans import product_dtype
from dnnc.runtime.checking import Tolerance
from dnnc.runtime.evaluator import evaluate

_NOISE_MARGIN = 32
_TIE_REACH = 2**-19
_ROUGH_TIE_REACH = 2**-16
"""The error of the GPU's own tanh, which cells with 16-bit products use."""
_TIE_MARGIN = 16


@torch.no_grad()
def errors_against_float64(
    compiled: Compiled, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor] | torch.Tensor
) -> list[float]:
    """For each result, its largest error as a share of what is allowed: 1 or less passes."""
    everything = compiled.with_bound(tensors)
    graph, sizes = compiled.specialize(everything, bind_dims(compiled.function.parameters, everything))
    results = [results] if isinstance(results, torch.Tensor) else results
    expected = evaluate(graph, everything, sizes)

    def errors(noises: Sequence[float], wanted: Sequence[torch.Tensor] = expected) -> list[float]:
        return [
            Tolerance(topological([output.node])).error(got, want, output.node.dtype, noise)
            for output, got, want, noise in zip(graph.outputs, results, wanted, noises, strict=True)
        ]

    if max(found := errors([0] * len(expected))) <= 1:
        return found
    # Where terms cancel, the result's own size says nothing of what f32 must lose. Rounding each value to f32 does.
    rough = evaluate(graph, everything, sizes, in_f32=True)
    noises = [_NOISE_MARGIN * _mean(_distance(a, b)) for a, b in zip(rough, expected, strict=True)]
    if max(found := errors(noises)) <= 1 or not any(isinstance(node, Dot | Scan) for node in graph.nodes()):
        return found
    # A value next to a tie may round either way, and a product or a recurrence spreads that over many results.
    is_rough = any(isinstance(node, Scan) and product_dtype(node.body.nodes()) for node in graph.nodes())
    nudge = _ROUGH_TIE_REACH if is_rough else _TIE_REACH
    ends = (evaluate(graph, everything, sizes, nudge=side * nudge) for side in (-1, 1))
    reaches = [_distance(low, y) + _distance(high, y) for y, low, high in zip(expected, *ends, strict=True)]
    noises = [noise + _TIE_MARGIN * _mean(reach) for noise, reach in zip(noises, reaches, strict=True)]
    return list(map(min, found, errors(noises, list(map(_towards, results, expected, reaches)))))


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() - b.double()).abs().nan_to_num(0, posinf=0)


def _mean(x: torch.Tensor) -> float:
    return float(x.mean().nan_to_num(0))


def _towards(got: torch.Tensor, expected: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """The nearest value that is within reach of the expected one."""
    return expected.double() + (got.to(reach) - expected.double()).nan_to_num(0).clamp(-reach, reach)
