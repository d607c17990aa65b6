"""Finds a prepared call from its tensors, in the few microseconds that a small call can spare."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.autograd import forward_ad

from dnnc.runtime.buffers import signature
from dnnc.runtime.call import Outs
from dnnc.runtime.devices import INTERPRETING
from dnnc.tuning import session

_T = TypeVar("_T")
MOST_CACHED_CALLS = 1024

_is_grad_enabled, _is_interpreting, _numel = torch.is_grad_enabled, INTERPRETING.get, torch.Tensor.numel
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def remember(cache: dict[Any, Any], key: Hashable, value: _T) -> _T:
    """Exact shapes may never repeat, so their caches are bounded. A miss finds its kernels still compiled."""
    if len(cache) >= MOST_CACHED_CALLS:
        cache.clear()
    cache[key] = value
    return value


def as_outs(out: Any) -> Outs:
    return out if isinstance(out, (tuple, list)) else (out,)


class CallCache(Generic[_T]):
    """Each entry may hold tensors of its own, such as weights. It is found together with all of its inputs."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[_T, Sequence[torch.Tensor], Callable[..., bool]]]] = {}

    def find(
        self, key: Hashable, tensors: Sequence[torch.Tensor], outs: Outs = ()
    ) -> tuple[_T, list[torch.Tensor]] | None:
        try:
            entries = self._entries[_bucket(key, tensors, outs)]
        except (KeyError, TypeError):  # if they are not plain tensors, preparing says which
            return None
        for value, held, matches in entries:
            inputs = [*tensors, *held]
            if matches(_with_outs(inputs, outs) if outs else inputs):
                return value, inputs
        return None

    def add(
        self, key: Hashable, tensors: Sequence[torch.Tensor], outs: Outs, value: _T, held: Sequence[torch.Tensor] = ()
    ) -> tuple[_T, list[torch.Tensor]]:
        bucket, inputs = _bucket(key, tensors, outs), [*tensors, *held]
        entry = value, held, signature(_with_outs(inputs, outs))
        remember(self._entries, bucket, [entry, *self._entries.get(bucket, ())][:MOST_CACHED_CALLS])
        return value, inputs


def _bucket(key: Hashable, tensors: Sequence[torch.Tensor], outs: Outs) -> Hashable:
    """What a signature cannot see, and enough of the shapes that few signatures need trying."""
    return (
        key,
        _is_grad_enabled(),
        session.chooser,
        _is_interpreting(),
        forward_ad._current_level,
        _count_dispatch_modes(),
        tuple(map(type, outs)) if outs else None,
        _numel(tensors[0]) if len(tensors) == 1 else tuple(map(_numel, tensors)),
    )


def _with_outs(inputs: list[torch.Tensor], outs: Outs) -> list[torch.Tensor]:
    return inputs + [out for out in outs if out is not None]
