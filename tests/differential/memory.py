"""Tensors between guard zones. Bytes of all ones, which are NaN in every float type, fill whatever is not a value."""

import bisect
import contextlib
from unittest import mock

import torch
from triton.runtime.interpreter import InterpreterBuilder

from dnnc.runtime import interpreter, launch
from dnnc.runtime.buffers import Allocation, byte_span

_GUARD_BYTES = 4096
_POISON = 255


class Memory:
    def __init__(self, device):
        self.device, self._arenas, self._frozen, self._spans = device, [], [], []

    def empty(self, shape, strides, dtype, offset=0):
        """`offset` elements past an aligned address."""
        span = sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)) + 1
        size = (offset + span) * dtype.itemsize + 2 * _GUARD_BYTES
        arena = torch.full([size], _POISON, dtype=torch.uint8, device=self.device)
        # Not a view of the arena, since autograd treats a result that is a view apart.
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        tensor.set_(arena.untyped_storage(), _GUARD_BYTES // dtype.itemsize + offset, shape, strides)
        self._arenas.append((arena, tensor.detach()))
        self.allow(tensor)
        return tensor

    def allow(self, tensor):
        if tensor.numel():
            bisect.insort(self._spans, (tensor.data_ptr(), tensor.data_ptr() + byte_span(tensor)))

    def freeze(self):
        """The latest tensor is an input."""
        arena, _ = self._arenas.pop()
        self._frozen.append((arena, arena.clone()))

    def assert_untouched(self):
        assert all(torch.equal(arena, before) for arena, before in self._frozen), "a kernel wrote to an input"
        for arena, tensor in self._arenas:
            outside, size = arena.to("cpu", copy=True), tensor.itemsize
            strides = [stride * size for stride in tensor.stride()]
            outside.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size).fill_(_POISON)
            assert (outside == _POISON).all(), f"a kernel wrote outside a {tensor.dtype}{list(tensor.shape)}"

    @contextlib.contextmanager
    def guarding(self):
        """Inside, results and scratch get guard zones too, and the interpreter checks the address of every access."""

        def allocate(allocation):
            tensor = self.empty(allocation.shape, allocation.strides, allocation.dtype)
            return tensor.zero_() if allocation.zeroed else tensor

        with (
            mock.patch.object(Allocation, "__call__", allocate),
            mock.patch.object(Allocation, "quick", lambda allocation: allocation),
            mock.patch.object(launch._Script, "_pool", return_value=set()),
            self._checking(InterpreterBuilder, "create_masked_load", 0, 1),
            self._checking(InterpreterBuilder, "create_masked_store", 0, 2),
            self._checking(interpreter, "_stock_atomic", 1, 3),
        ):
            yield

    def _checking(self, owner, method, pointers_at, mask_at):
        stock = getattr(owner, method)

        def checked(builder, *operands):
            pointers = operands[pointers_at]
            if (used := pointers.data[operands[mask_at].data]).size:
                first, last = int(used.min()), int(used.max())
                start, end = self._spans[bisect.bisect(self._spans, (first + 1,)) - 1]
                assert start <= first <= last < end, (
                    f"{method} at bytes {first - start} to {last - start} of {end - start}"
                )
            return stock(builder, *operands)

        return mock.patch.object(owner, method, checked)
