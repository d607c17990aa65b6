"""Every primitive as a function of torch tensors: `dnnc.ops.softmax(x, axis=-1)`.

Besides the primitive's own arguments, each takes the result's `dtype`, `layout` and `device`, and `out`.
On real tensors it runs at once. Inside `dnnc.jit` it joins the graph.
"""

from collections.abc import Callable
from typing import Any

from dnnc.api.eager import OPS
from dnnc.errors import Error, unknown

__all__ = list(OPS)
globals().update(OPS)


class _UnknownOp(Error, AttributeError):
    pass


def __getattr__(name: str) -> Callable[..., Any]:
    raise _UnknownOp(unknown("op", name, __all__).message)
