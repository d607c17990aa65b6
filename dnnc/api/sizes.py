"""Tensors at other sizes than a call's, for recording one program that serves them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping

import torch

from dnnc.api.arguments import require_dense
from dnnc.api.recording import StandIn
from dnnc.runtime.buffers import dim_order

_FIRST_TELLTALE = 1201


def telltale_sizes(tensors: Iterable[torch.Tensor]) -> Iterator[int]:
    """Primes that none of the tensors has as a dim. Equal sizes share a name in a program, so these get their own."""
    taken = {extent for tensor in tensors for extent in tensor.shape}
    primes = (n for n in itertools.count(_FIRST_TELLTALE) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return (n for n in primes if n not in taken)


def resized(tensor: torch.Tensor, extents: Mapping[int, int], also_if_one: Container[int] = ()) -> torch.Tensor:
    """A tensor without data that has these dims changed. 0 and 1 stay, since programs state them as numbers."""
    require_dense(tensor, "an input")
    shape = [
        extents.get(dim, extent) if extent > (dim not in also_if_one) else extent
        for dim, extent in enumerate(tensor.shape)
    ]
    strides = torch.empty_permuted(shape, dim_order(tensor), device="meta").stride()
    return StandIn.without_data(shape, strides, tensor.dtype, tensor.device)
