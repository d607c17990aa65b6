"""Checks a compiled function's results against float64."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dnnc.api.arguments import bind_dims
from dnnc.api.compiled import Compiled
from dnnc.ir.graph import topological
from dnnc.runtime.checking import Tolerance
from dnnc.runtime.evaluator import evaluate


@torch.no_grad()
def errors_against_float64(
    compiled: Compiled, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor] | torch.Tensor
) -> list[float]:
    """For each result, its largest error as a share of what is allowed: 1 or less passes."""
    everything = compiled.with_bound(tensors)
    graph, sizes = compiled.specialize(everything, bind_dims(compiled.function.parameters, everything))
    results = [results] if isinstance(results, torch.Tensor) else results
    return [
        Tolerance(topological([output.node])).error(got, expected, output.node.dtype)
        for output, got, expected in zip(graph.outputs, results, evaluate(graph, everything, sizes), strict=True)
    ]
