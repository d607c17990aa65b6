"""Runs a graph's nodes through the table of rules."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from dnnc.errors import Error, Location
from dnnc.frontends.onnx.builder import Builder
from dnnc.frontends.onnx.folding import Unfolded
from dnnc.frontends.onnx.rules import RULES
from dnnc.frontends.onnx.rules.table import named_arguments
from dnnc.frontends.onnx.tensors import CODES, dtype_of
from dnnc.frontends.onnx.values import Value
from dnnc.ir import limits
from dnnc.ir.expr import Unresolved

DOMAINS = ("", "ai.onnx")
MALFORMED = (
    *(ArithmeticError, LookupError, RecursionError, TypeError, ValueError),
    *(onnx.checker.ValidationError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError),
)
"""What `onnx` and the rules raise for a list of the wrong length, a stride of 0, and so on."""


def opset_of(proto: onnx.ModelProto | FunctionProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in DOMAINS), default=0)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (message := f"{what}: {error.message}",)
        error.message, error.location = message, None
        raise
    except Unresolved as unresolved:
        raise Unfolded(f"{what}: it needs the size of {', '.join(sorted(unresolved.names))}; fix those dims") from None
    except MALFORMED as error:
        raise Error(f"{what} is malformed: {error}") from error


@dataclass(frozen=True)
class Frame:
    """The values of a graph, or of the function that defines an op."""

    builder: Builder
    opset: int
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Those of the node that a function stands for."""
    keeps_names: bool = True

    def run(self, graph: GraphProto) -> list[Value]:
        """Its outputs, once its inputs are among `values`."""
        tensors = {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}
        for name, tensor in tensors.items():
            with blaming(f"initializer {name!r}"):
                self._define(name, self.builder.weight(*_array(tensor), name * self.keeps_names))
        with self.builder.finding_ties():
            return self._run_nodes(graph.node, [output.name for output in graph.output])

    def _run_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        for number, node in enumerate(nodes, 1):
            stem = next(filter(None, node.output), "value")
            with blaming(what := f"{node.op_type} node {node.name or stem!r}"):
                if self.keeps_names:
                    self.builder.stem, self.builder.location = stem, Location("<model>", number, 1, what)
                results = self._results(self._with_attributes(node))
                for at, name in enumerate(node.output):
                    if name and at >= len(results):
                        raise Error(f"dnnc gives only {len(results)} of its outputs, and so not {name!r}")
                    if name:
                        self._define(name, results[at])
        return list(map(self._value, outputs))

    def _define(self, name: str, value: Value) -> None:
        if name in self.values.maps[0]:
            raise Error(f"{name!r} is defined twice")
        self.values[name] = value
        if self.keeps_names:
            self.builder.name(value, name)

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise Error(f"no input, initializer or earlier node gives {name!r}")
        return self.values[name]

    def _results(self, node: NodeProto) -> Sequence[Value]:
        schema, inputs = (
            onnx.defs.get_schema(node.op_type, self.opset),
            [self._value(x) if x else None for x in node.input],
        )
        types = {name: _type(self.values[name]) for name in node.input if name}
        has_body = any(attribute.type == AttributeProto.GRAPH for attribute in node.attribute)
        is_checked = not has_body and node.op_type != "Einsum"  # on a faulty equation, ONNX's check never returns
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types) if is_checked else {}
        codes = [inferred[name].tensor_type.elem_type if name in inferred else 0 for name in node.output]
        dtypes = [dtype_of(code) if code else None for code in codes]
        rule = RULES[node.op_type]
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        context = {"builder": self.builder, "opset": self.opset, "outputs": len(node.output), "result": dtypes[0]}
        while inputs and inputs[-1] is None:
            inputs.pop()
        returned = rule(*inputs, **named_arguments(rule, attributes, context))
        if returned is None:
            return self._by_definition(node, schema, types)
        results = [returned] if isinstance(returned, Value) else returned
        return [x.to(dtype or x.dtype) for x, dtype in zip(results, dtypes, strict=False)]

    def _by_definition(self, node: NodeProto, schema: OpSchema, types: Mapping[str, TypeProto]) -> list[Value]:
        """Through the function of simpler ops that the standard gives."""
        source: Any = schema
        versions = source.all_function_opset_versions
        version = max((v for v in versions if v <= self.opset), default=min(versions))
        if version in source.context_dependent_function_opset_versions:
            given = [types.get(name, TypeProto()).SerializeToString() for name in node.input]
            text = source.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), given)
        else:
            text = source.get_function_with_opset_version(version)
        if not (function := FunctionProto.FromString(text)).node:
            raise Unfolded("the standard defines it only for other attributes, or for fixed dims")
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        values = {inner: self.values[outer] for inner, outer in zip(function.input, node.input, strict=False) if outer}
        attributes = defaults | {attribute.name: attribute for attribute in node.attribute}
        frame = Frame(self.builder, opset_of(function), ChainMap(values), attributes, keeps_names=False)
        wanted = [name for name, outer in zip(function.output, node.output, strict=False) if outer]
        results = frame._run_nodes(function.node, wanted)
        return [results.pop(0) if outer else self.values[node.input[0]] for outer in node.output]

    def _with_attributes(self, node: NodeProto) -> NodeProto:
        """In place of its references to those of the function's node."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        resolved = helper.make_node(node.op_type, node.input, node.output)
        for own in node.attribute:
            if given := self.attributes.get(own.ref_attr_name) if own.ref_attr_name else own:
                resolved.attribute.append(given)
                resolved.attribute[-1].name = own.name
        return resolved

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                array, dtype = _array(value)
                if array.size == 1:
                    return self.builder.full(array.astype(float if dtype.is_float else int).item(), dtype, array.shape)
                return self.builder.weight(array, dtype)
            case AttributeProto.GRAPH:
                return functools.partial(self._body, value)
        return value

    def _body(self, graph: GraphProto, *inputs: Value) -> list[Value]:
        given = dict(zip((x.name for x in graph.input), inputs, strict=True))
        return replace(self, values=self.values.new_child(given), keeps_names=False).run(graph)


def _type(x: Value) -> TypeProto:
    return helper.make_tensor_type_proto(CODES[x.dtype], [n if isinstance(n, int) else None for n in x.shape])


def _array(tensor: TensorProto | onnx.SparseTensorProto) -> tuple[Any, Any]:
    """And its dtype."""
    if isinstance(tensor, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL:
            raise Error("its data is in another file, which has not been loaded")
        return numpy_helper.to_array(tensor), dtype_of(tensor.data_type)
    (values, dtype), (places, _) = _array(tensor.values), _array(tensor.indices)
    limits.MODEL_BYTES.check(math.prod(tensor.dims) * values.itemsize)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, dense.shape)] = values
    return dense, dtype
