"""Records the ATen ops that PyTorch code dispatches."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import dnnc.ops as ops
from dnnc.api.recording import ACTIVE, Recorder, StandIn, caller_location
from dnnc.errors import Error
from dnnc.frontends.aten import RULES, WHOLE, Rule
from dnnc.frontends.aten.norms import NO_UPDATES
from dnnc.frontends.decompositions import decompositions
from dnnc.frontends.recurrent_layers import OneStepLayers
from dnnc.frontends.results import expected_results
from dnnc.frontends.sampling import DRAWS
from dnnc.frontends.whole_ops import WholeOps, has_rule

_TAKEN_ON_TRUST = torch.tensor(True, device="cpu")
"""The outcome of PyTorch's checks of values, such as those in `torch.distributions`."""


class Tracer(TorchDispatchMode):
    """An op with no rule is taken apart by its decomposition, where it has one."""

    _whole: Container[str] = WHOLE

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._decomposing: list[Any] = []
        self._modes = OneStepLayers(), WholeOps(self._whole)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would import it to skip it, which takes a second. Dynamo never follows a trace this far."""
        return False

    def __enter__(self) -> Self:
        for mode in self._modes:
            mode.__enter__()  # type: ignore[no-untyped-call]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)  # type: ignore[no-untyped-call]
        for mode in reversed(self._modes):
            mode.__exit__(*failure)  # type: ignore[no-untyped-call]

    @property
    def recorder(self) -> Recorder:
        recorder = ACTIVE.get()
        assert recorder is not None
        return recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Fake tensors, such as a module's weights under torch.export, dispatch even a look at their device.
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        try:
            return self._record(op, args, kwargs or {})
        except Error as error:
            error.location = error.location or caller_location()
            raise

    def _record(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name == "_is_all_true":
            return _TAKEN_ON_TRUST
        if name in ("_local_scalar_dense", "is_nonzero"):
            if args[0] is _TAKEN_ON_TRUST:
                return True
            raise Error("a jitted function cannot read a tensor's value in Python; use torch.where to choose by it")
        # Only the forward of an autograd.Function runs with forward-mode gradients off.
        if self.recorder.takes_gradients and not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise Error("dnnc.jit cannot follow a torch.autograd.Function; state its gradient with detach()")
        # torch.tensor ends with these.
        if name == "lift_fresh" or (
            name == "detach_" and not isinstance(args[0], StandIn) and not args[0].requires_grad
        ):
            return args[0]
        if op._schema.is_mutable:
            return self._update(op, args, kwargs)
        if name in DRAWS:
            return self._draw(op, args, kwargs)
        # In inference mode, composite ops such as max(a, b) arrive whole.
        if not has_rule(name) or (op._can_decompose() and name not in WHOLE):
            return self._decompose(op, args, kwargs)
        return self._apply(RULES[name], op, args, kwargs)

    def _draw(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kwargs.get("generator") is not None:
            raise Error(f"dnnc.jit cannot compile {op} with a generator; it takes its seeds from PyTorch's default one")
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        return self._apply(partial(DRAWS[op.overloadpacket.__name__], self.recorder.draw_keys), op, args, options)

    def _apply(self, rule: Rule, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        expected = expected_results(op, args, kwargs)
        try:
            inspect.signature(rule).bind(*args, **kwargs, to=expected)
        except TypeError:
            raise Error(f"dnnc.jit cannot compile {op} with these arguments") from None
        results = pytree.tree_map(self._with_strides, expected, rule(*args, **kwargs, to=expected))
        for tensor in [args[0], *pytree.tree_leaves(results)] if op.is_view else ():
            if isinstance(tensor, StandIn):
                tensor.is_aliased = True
        return results

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._decomposing.append(op)
        try:
            # A torch function mode would send the op's own kernel back to the dispatcher.
            with self, torch._C.DisableTorchFunction():
                result = op.decompose(*args, **kwargs)
                if result is NotImplemented and op in decompositions():
                    result = decompositions()[op](*args, **kwargs)
            if result is NotImplemented:
                raise Error(f"dnnc.jit cannot compile {self._decomposing[0]}")
            return result
        finally:
            self._decomposing.pop()

    def _update(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`y += 1` names a new value `y`, which is the same thing if nothing else can see the old one."""
        name, target = op.overloadpacket.__name__, args[0]
        plain = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), op._overloadname, None)
        is_known = name in DRAWS or (name.endswith("_") and plain is not None)
        if not self._may_change(target) or not is_known:
            raise Error(
                f"a jitted function may change in place only what it made and has no view of, unlike {name} here"
            )
        result = self._draw(op, args, kwargs) if name in DRAWS else self._record(plain, args, kwargs)
        if result.shape != target.shape or (self.recorder.takes_gradients and not torch.is_grad_enabled()):
            raise Error(f"dnnc.jit cannot compile this use of {name}; return a new tensor")
        self._assign(target, result)
        return target

    def _may_change(self, target: Any) -> bool:
        if isinstance(target, torch.Tensor) and not isinstance(target, StandIn):
            raise Error(NO_UPDATES)
        return isinstance(target, StandIn) and not target.is_aliased

    def _assign(self, target: Any, value: StandIn) -> None:
        target.value = ops.reorder(value, dtype=target.dtype).value

    def _with_strides(self, expected: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """PyTorch's choice between a view and a copy depends on them. The location is for errors about the value."""
        name = self.recorder.name_of(value)
        return self.recorder.stand_in(replace(name, location=name.location or caller_location()), expected.stride())
