"""Checks a compiled function's results against float64."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dnnc.api.arguments import bind_dims
from dnnc.api.compiled import Compiled
from dnnc.ir.graph import topological
from dnnc.runtime.checking import Tolerance
from dnnc.runtime.evaluator import evaluate

_NOISE_MARGIN = 32


@torch.no_grad()
def errors_against_float64(
    compiled: Compiled, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor] | torch.Tensor
) -> list[float]:
    """For each result, its largest error as a share of what is allowed: 1 or less passes."""
    everything = compiled.with_bound(tensors)
    graph, sizes = compiled.specialize(everything, bind_dims(compiled.function.parameters, everything))
    results = [results] if isinstance(results, torch.Tensor) else results
    expected = evaluate(graph, everything, sizes)

    def errors(noises: Sequence[float]) -> list[float]:
        return [
            Tolerance(topological([output.node])).error(got, want, output.node.dtype, noise)
            for output, got, want, noise in zip(graph.outputs, results, expected, noises, strict=True)
        ]

    if max(found := errors([0] * len(expected))) <= 1:
        return found
    # Where terms cancel, the result's own size says nothing of what f32 must lose. Rounding each value to f32 does.
    rough = evaluate(graph, everything, sizes, in_f32=True)
    losses = ((a.double() - b.double()).abs().nan_to_num(0, posinf=0) for a, b in zip(rough, expected, strict=True))
    return errors([_NOISE_MARGIN * float(loss.mean().nan_to_num(0)) for loss in losses])
