"""From a model, or its file, to a module."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import FunctionProto, GraphProto, ModelProto, ValueInfoProto

from dnnc.api.loading import read_bytes
from dnnc.errors import Error
from dnnc.frontends.onnx.builder import Builder
from dnnc.frontends.onnx.folding import Unfolded
from dnnc.frontends.onnx.graphs import DOMAINS, Frame, blaming, opset_of
from dnnc.frontends.onnx.rules import RULES
from dnnc.frontends.onnx.tensors import DTYPES, dtype_of, type_name
from dnnc.frontends.onnx.values import Tie
from dnnc.ir import limits
from dnnc.ir.expr import Expr, Shape, Size, Symbol, of
from dnnc.ir.graph import Node
from dnnc.ir.program import Module
from dnnc.passes.garbage import collecting_later

_Body = TypeVar("_Body", bound=GraphProto | FunctionProto)
_FIRST_OPSET = 7
"""Broadcasting and several ops meant something else before."""
_KEYWORDS = ("true", "false", "inf", "nan")


def load(path: Path) -> Module:
    data = read_bytes(path, limits.MODEL_BYTES)
    with blaming(str(path)):
        try:
            model = supported(ModelProto.FromString(data))
        except DecodeError:
            raise Error("it is not an ONNX model, or is cut short") from None
        try:
            # It refuses absolute paths, `..` and links, and reads no further than a file's end.
            onnx.load_external_data_for_model(model, str(path.absolute().parent))
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise Error(f"cannot read its external data: {error}") from None
        return convert(model)[0]


def supported(model: ModelProto) -> ModelProto:
    """The model without functions of its own and without the oldest ops; or one error for all that dnnc lacks."""
    if not model.graph.output:
        raise Error("it is not an ONNX model with outputs")
    if opset_of(model) < _FIRST_OPSET and any(n.op_type == "PRelu" for n in nodes_of(model.graph)):
        raise Error(f"before opset {_FIRST_OPSET}, PRelu does not say along which dim its slopes lie")
    _check_op_count(model)
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
        if 0 < opset_of(model) < _FIRST_OPSET:
            model = onnx.version_converter.convert_version(model, _FIRST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise Error(f"it cannot be restated without functions, in opset {_FIRST_OPSET} or later: {error}") from None
    lacking = {"ops": missing_ops(model.graph), "types": missing_types(model.graph)}
    if lists := [f"these {what}: {', '.join(names)}" for what, names in lacking.items() if names]:
        raise Error(f"dnnc lacks {'; and '.join(lists)}")
    return model


def _check_op_count(model: ModelProto) -> None:
    """Before its functions are inlined, since a few that each call the next twice would fill any memory."""
    bodies: dict[object, GraphProto | FunctionProto] = {(f.domain, f.name, f.overload): f for f in model.functions}
    ops = {
        key: [(node.domain, node.op_type, node.overload) for inner in _graphs(body) for node in inner.node]
        for key, body in (bodies | {"main": model.graph}).items()
    }
    calls: dict[object, list[object]] = {key: [op for op in own if op in bodies] for key, own in ops.items()}
    limits.check_calls({key: len(own) for key, own in ops.items()}, calls, lambda _: None)


def missing_ops(graph: GraphProto) -> list[str]:
    names = {node.op_type if node.domain in DOMAINS else f"{node.domain}.{node.op_type}" for node in nodes_of(graph)}
    return sorted(name if str(name).isidentifier() else repr(name) for name in names - RULES.keys())


def missing_types(graph: GraphProto) -> list[str]:
    types = [x.type for x in (*graph.input, *graph.output)]
    kinds = {kind.removesuffix("_type") for x in types if (kind := x.WhichOneof("value")) not in (None, "tensor_type")}
    codes = {x.tensor_type.elem_type for x in types} | {x.data_type for g in _graphs(graph) for x in g.initializer}
    return sorted(kinds | set(map(type_name, codes - {0, *DTYPES})))


def nodes_of(graph: GraphProto) -> Iterator[onnx.NodeProto]:
    """With those of the graphs inside it."""
    return (node for inner in _graphs(graph) for node in inner.node)


def _graphs(graph: _Body) -> Iterator[_Body | GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs(attribute.g)


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Older models list their weights too."""
    weights = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    return [x for x in graph.input if x.name not in weights]


@collecting_later()
def convert(
    model: ModelProto,
    values: Mapping[str, NDArray[Any]] = {},
    shapes: Mapping[str, Sequence[int]] = {},
    is_exact: bool = False,
) -> tuple[Module, list[Node]]:
    """The module of a `supported` model, and its outputs. `values` make inputs weights, and `shapes` fix their dims."""
    graph, inputs = model.graph, inputs_of(model.graph)
    dims = _shapes(inputs, {**shapes, **{name: x.shape for name, x in values.items()}})
    names = {x.name for x in (*graph.input, *graph.initializer)} | {x for node in graph.node for x in node.output}
    names |= {x.values.name for x in graph.sparse_initializer}
    if len(dims) < len(inputs) or "" in (x.name for x in (*inputs, *graph.initializer, *graph.output)):
        raise Error("each input, initializer and output needs a name of its own")
    if not all(isinstance(name, str) for name in names):
        raise Error("a value's name is not UTF-8 text")
    while True:
        frame = Frame(builder := Builder(names, is_exact), opset_of(model))
        for x in inputs:
            with blaming(f"input {x.name!r}"):
                dtype = dtype_of(x.type.tensor_type.elem_type)
                known = values.get(x.name)
                value = builder.input(x.name, dtype, dims[x.name]) if known is None else builder.weight(known, dtype)
                frame.values[x.name] = value
        try:
            outputs = list(zip((x.name for x in graph.output), frame.run(graph), strict=True))
            return builder.finish(outputs), [value.node for _, value in outputs]
        except Tie as tie:
            dims = _tied(dims, tie.ties)


def _tied(dims: Mapping[str, Shape], ties: Sequence[tuple[Symbol, Size]]) -> dict[str, Shape]:
    equals: dict[object, Size] = {}

    def final(size: Size) -> Size:
        while size in equals:
            size = equals[size]
        return size

    for symbol, size in ties:
        if isinstance(own := final(of(symbol)), Expr) and own != final(size):
            equals[own] = final(size)
    return {name: tuple(map(final, shape)) for name, shape in dims.items()}


def _shapes(inputs: Sequence[ValueInfoProto], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """A dim's name becomes a word, and a dim without one is named after its input and its axis."""
    words, taken = dict[object, str](), set(_KEYWORDS)

    def size(x: ValueInfoProto, axis: int, dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if len(given.get(x.name, ())) > axis:
            return given[x.name][axis]
        key = dim.dim_param if dim.dim_param not in ("", "?", "None") else (x.name, axis)
        if key not in words:
            word = re.sub(r"[^A-Za-z0-9_]+", "_", key if isinstance(key, str) else f"{x.name}_{axis}")
            word = f"_{word}" if word[0].isdigit() else word
            while word in taken:
                word += "_"
            taken.add(words.setdefault(key, word))
        return of(Symbol(words[key]))

    def shape(x: ValueInfoProto) -> Shape:
        if x.type.tensor_type.HasField("shape"):
            return tuple(size(x, axis, dim) for axis, dim in enumerate(x.type.tensor_type.shape.dim))
        if x.name not in given:
            raise Unfolded(f"input {x.name!r} has no shape; give it one, with names for the dims that vary")
        return tuple(given[x.name])

    return {x.name: shape(x) for x in inputs}
