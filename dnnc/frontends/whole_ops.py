"""Keeps PyTorch from taking apart the ops that have rules of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dnnc.api.recording import ACTIVE
from dnnc.frontends.aten import RULES

_TAKEN_APART_IN_CELLS = {"layer_norm", "rms_norm", "group_norm", "gather"}
"""A recurrence cannot gather from its state, and its schedules are made for norms that are means and variances."""

_CALLERS = {"interpolate", "multi_head_attention_forward"}
"""Python functions that call whole ops. A mode does not see inside them."""


def has_rule(name: str) -> bool:
    return name in RULES and not _is_taken_apart(name)


def _is_taken_apart(name: str) -> bool:
    recorder = ACTIVE.get()
    return name in _TAKEN_APART_IN_CELLS and recorder is not None and recorder.is_nested


class WholeOps(TorchFunctionMode):
    """It is autograd's layer of the dispatcher that takes ops apart, and a trace has no other use for that."""

    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name not in _CALLERS and (name not in self._names or _is_taken_apart(name)):
            return function(*args, **kwargs or {})
        with torch._C._AutoDispatchBelowAutograd(), _with_any_algorithm():
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def _with_any_algorithm() -> Iterator[None]:
    """Or else `F.interpolate` indexes, on a GPU. dnnc's kernels are all deterministic."""
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
