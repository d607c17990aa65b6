"""Every primitive as a function of torch tensors: `dnnc.ops.softmax(x, axis=-1)`.

Besides the primitive's own arguments, each takes the result's `dtype`, `layout` and `device`, and `out`.
On real tensors it runs at once. Inside `dnnc.jit` it joins the graph.
"""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from dnnc import errors as _errors
from dnnc.api.eager import OPS as _OPS

__all__ = list(_OPS)
globals().update(_OPS)


class _UnknownOp(_errors.Error, AttributeError):
    pass


def __getattr__(name: str) -> _Callable[..., _Any]:
    raise _UnknownOp(_errors.unknown("op", name, __all__).message)
