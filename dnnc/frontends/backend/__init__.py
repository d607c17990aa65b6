"""`torch.compile(model, backend="dnnc")`.

Each run of nodes that dnnc can compile becomes one `dnnc::call`, whose gradient is dnnc's. AOTAutograd then traces the
graph that is left. It differentiates the other nodes, and keeps PyTorch's rules for aliases and changes in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from dnnc.errors import Error
from dnnc.frontends.backend.partition import insert_regions
from dnnc.frontends.backend.running import runnable


def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings:
        raise Error(f"the dnnc back end takes no {' or '.join(settings)}; to tune it, call inside dnnc.tune()")
    if not insert_regions(module):
        return module.forward
    compile_ = aot_autograd(
        fw_compiler=runnable, partition_fn=min_cut_rematerialization_partition, keep_inference_input_mutations=True
    )
    return compile_(module, inputs)
