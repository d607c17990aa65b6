"""The table of rules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from dnnc.errors import Error, unknown
from dnnc.frontends.onnx.values import Value

Rule = Callable[..., Value | Sequence[Value] | None]
"""Takes a node's inputs by position and its attributes by name. Its results are then rounded to ONNX's dtypes.

It may also ask, by name, for the `builder`, the `opset`, the number of `outputs`, or the dtype of the first `result`.
If it gives None, the node is taken as the function of simpler ops that the standard defines it by.
"""
_Rule = TypeVar("_Rule", bound=Rule)
_Choice = TypeVar("_Choice")
_signature = functools.cache(inspect.signature)

_BY_DEFINITION = """
    AffineGrid BlackmanWindow CausalConvWithState CenterCropPad DynamicQuantizeLinear HammingWindow HannWindow
    LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss RotaryEmbedding Shrink SoftmaxCrossEntropyLoss
    SwiGLU
"""
RULES: dict[str, Rule] = dict.fromkeys(_BY_DEFINITION.split(), lambda *_, **__: None)


@dataclass(frozen=True)
class Attributes:
    """Some that several ops have. A rule takes them as one parameter of such a type."""


def rule_for(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update((op, rule) for op in ops)
        return rule

    return register


def named_arguments(rule: Rule, attributes: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """No attribute is ignored."""
    parameters, left = _signature(rule, eval_str=True).parameters, dict(attributes)
    named = {name: context[name] for name in context.keys() & parameters.keys()}
    for name, parameter in parameters.items():
        if isinstance(kind := parameter.annotation, type) and issubclass(kind, Attributes):
            named[name] = kind(**{x.name: left.pop(x.name) for x in fields(kind) if x.name in left})
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (refused := sorted(left.keys() - (parameters.keys() - named.keys()))):
        raise Error(f"dnnc cannot honour its attribute {refused[0]!r}")
    return left | named


def choice(attribute: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name not in choices:
        raise unknown(attribute, name, choices)
    return choices[name]
