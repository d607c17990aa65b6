"""Nested arguments and results. Tuples, lists and dicts take short cuts, since pytree costs more than a launch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dnnc.errors import Error

_OWN_KEYS = {str, int, type(None), torch.dtype}
_Tensor = torch.Tensor


def outline(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    """All that a trace assumes of a value but its tensors, which are added to `tensors` in pytree's order."""
    kind: Any = type(value)
    if kind is tuple or kind is list or kind is dict:
        parts: list[Hashable] = [kind, *value] if kind is dict else [kind]
        for item in value.values() if kind is dict else value:
            if type(item) in _OWN_KEYS:
                parts.append(item)
            elif isinstance(item, _Tensor):
                tensors.append(item)
                parts.append(_Tensor)
            else:
                parts.append(outline(item, tensors))
        return tuple(parts)
    if isinstance(value, (int, float, np.floating)):
        return kind, repr(value)  # which tells True from 1 and 0.0 from -0.0, and finds NaN again
    if isinstance(value, torch.nn.Module):
        return value, *_holdings(value, [])
    leaves, structure = pytree.tree_flatten(value)
    if not structure.is_leaf():
        return structure, outline(leaves, tensors)
    if kind.__hash__ is None:
        raise Error(f"a {kind.__name__} is neither a torch tensor nor hashable, as a constant must be")
    return kind, value


def _holdings(module: torch.nn.Module, found: list[Hashable]) -> list[Hashable]:
    """Its modes, and which tensors it holds."""
    found.append(module.training)
    if module._parameters:
        found += map(id, module._parameters.values())
    if module._buffers:
        found += map(id, module._buffers.values())
    for child in module._modules.values():
        if child is not None:
            _holdings(child, found)
    return found


def numbered(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a template for `fill`: the tree with each leaf's position in its place."""
    leaves, structure = pytree.tree_flatten(tree)
    return leaves, pytree.tree_unflatten(range(len(leaves)), structure)


def fill(template: Any, leaves: Sequence[Any]) -> Any:
    kind = type(template)
    if kind is int:
        return leaves[template]
    if kind is tuple or kind is list:
        return kind([leaves[part] if type(part) is int else fill(part, leaves) for part in template])
    return pytree.tree_map(lambda position: leaves[position], template)
