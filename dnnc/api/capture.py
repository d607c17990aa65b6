"""A recorded function in the graphs of `torch.compile` and `torch.export`, as one call of the custom op.

Dynamo must not follow the recorder, so that runs at `comptime`, on the fake tensors. What it finds becomes an attribute
of the function, which Dynamo then reads and guards as it would any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from dnnc.api import custom_op  # noqa: F401  # registers the op
from dnnc.api.compiled import copied_into, outside_dynamo
from dnnc.api.probing import trace_at_dynamic_sizes
from dnnc.api.recording import Trace, draw_seed
from dnnc.api.trees import fill, numbered
from dnnc.runtime.devices import INTERPRETING

_F = TypeVar("_F", bound=Callable[..., Any])


class Recordable(Protocol):
    owners: list[torch.nn.Module]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace: ...


@dataclass
class _Site:
    text: str
    sources: list[int | torch.Tensor]
    """For each captured tensor, its position among those that the modules hold, or else itself."""
    seed: int | None
    results: Any


def _read_once(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def stays_with_pytorch(x: torch.Tensor) -> bool:
    """Whether a module leaves this input to PyTorch's own ops."""
    return not (x.is_cuda or (x.is_cpu and _is_interpreting()))


@_read_once
def _is_interpreting() -> bool:
    """Dynamo cannot read a context variable, so compiled code keeps the answer that it was compiled under."""
    return INTERPRETING.get()


def under_dynamo(function: Recordable, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    from torch._dynamo.comptime import comptime

    leaves, template = numbered((args, kwargs))  # noqa: RUF059  # _record_site reads the locals
    comptime(_record_site)
    site = getattr(function, _newest_site())
    if isinstance(site, str):
        torch._dynamo.graph_break(msg=site)
        return outside_dynamo(function, *args, out=out, **kwargs)  # which raises the error itself
    return _call(site, function, leaves, out)


def under_export(function: Recordable, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
    leaves, template = numbered((args, kwargs))
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        site = _site(function, leaves, template)
    return _call(site, function, leaves, out)


def _call(site: _Site, function: Recordable, leaves: Sequence[Any], out: Any) -> Any:
    held = _held(function, leaves)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    tensors += [held[source] if isinstance(source, int) else source for source in site.sources]
    if site.seed is not None:
        tensors[site.seed] = draw_seed(tensors[site.seed].device)
    return fill(site.results, copied_into(out, torch.ops.dnnc.call(site.text, tensors)))


def _held(function: Recordable, leaves: Sequence[Any]) -> list[torch.Tensor]:
    """The modules' tensors. By following this, Dynamo also comes to guard the modules' modes."""
    tensors: list[torch.Tensor] = []
    for owner in (*leaves, *function.owners):
        if isinstance(owner, torch.nn.Module):
            tensors += [*owner.parameters(), *owner.buffers()]
            _ = [module for module in owner.modules() if module.training]
    return tensors


def _site(function: Recordable, leaves: Sequence[Any], template: Any) -> _Site:
    trace = trace_at_dynamic_sizes(lambda concrete: function.trace(*fill(template, concrete)), leaves)
    positions = {id(tensor): position for position, tensor in enumerate(_held(function, leaves))}
    return _Site(trace.compiled.text, [positions.get(id(x), x) for x in trace.captured], trace.seed, trace.results)


_site_numbers = itertools.count()
_site_name = ""


def _record_site(context: Any) -> None:
    """Gives the function an attribute with the site, or with why there is none."""
    global _site_name
    function, leaves, template = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "leaves", "template")
    )
    function, leaves, template = _value(function), list(map(_value, leaves.items)), _value(template)
    try:
        site: _Site | str = _site(function, leaves, template)
    except Exception as error:
        site = f"{type(error).__name__}: {error}"
    _site_name = f"_site_{next(_site_numbers)}"
    setattr(function, _site_name, site)


@_read_once
def _newest_site() -> str:
    return _site_name


def _value(variable: Any) -> Any:
    """What one of Dynamo's variables stands for. Only tensors and integers stay symbolic; all else is guarded."""
    if variable.is_tensor():
        return variable.as_proxy().node.meta["example_value"]
    if (number := getattr(variable, "sym_num", None)) is not None:
        return number if isinstance(number, torch.SymInt) else variable.evaluate_expr()
    return variable.guard_as_python_constant()
