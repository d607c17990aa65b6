"""The `onnx.backend` interface."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from dnnc.api.calls import remember
from dnnc.api.compiled import Compiled, compile
from dnnc.errors import Error, unknown
from dnnc.frontends.onnx import models, tensors
from dnnc.frontends.onnx.folding import Unfolded
from dnnc.frontends.onnx.graphs import blaming
from dnnc.ir.graph import Node
from dnnc.runtime.devices import CPU, default_device, interpret

Arrays = Mapping[str, NDArray[Any]]
_Imported = tuple[Compiled, Sequence[Node]]


class Prepared(base.BackendRep):
    """Where an input's value shapes the graph, as a `Reshape`'s shape does, each value gets its own import."""

    def __init__(self, model: ModelProto, device: torch.device) -> None:
        with blaming("the model"):
            self._model, self._device = models.supported(model), device
        self._inputs = {x.name: x.type.tensor_type.elem_type for x in models.inputs_of(self._model.graph)}
        self._outputs = base.namedtupledict("Outputs", [x.name for x in model.graph.output])
        self._folded: set[str] = set()
        self._needs_sizes, self._runs = False, itertools.count()
        self._functions: dict[Hashable, _Imported] = {}
        with contextlib.suppress(Unfolded):
            self._import({})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From arrays, in the inputs' order or by name, to arrays."""
        arrays = self._by_name(inputs)
        function, types = self._function(arrays)
        given = [
            tensors.to_torch(arrays[p.name.text], p.type.dtype) if p.name.text in arrays else self._next_seed()
            for p in function.parameters
            if p.type.dtype
        ]
        with interpret() if self._device == CPU else torch.cuda.device(self._device):
            results = function.run([x.to(self._device) for x in given])
        return self._outputs(*map(tensors.to_numpy, results, types))

    def _next_seed(self) -> torch.Tensor:
        """Each run draws anew. A model that states its seeds repeats its runs when it is prepared again."""
        nodes = (node for node in models.nodes_of(self._model.graph) if node.op_type == "Dropout")
        is_seeded = any(attribute.name == "seed" for node in nodes for attribute in node.attribute)
        return torch.tensor(next(self._runs)) if is_seeded else torch.randint(2**62, ())

    def _by_name(self, inputs: Any) -> Arrays:
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(self._inputs):
                raise Error(f"the model takes {len(self._inputs)} input(s), not {len(inputs)}")
            inputs = dict(zip(self._inputs, inputs, strict=True))
        for name in inputs.keys() - self._inputs.keys():
            raise unknown("input", str(name), self._inputs)
        for name in self._inputs.keys() - inputs.keys():
            raise Error(f"no array is given for the input {name!r}")
        arrays = {name: np.asarray(inputs[name]) for name in self._inputs}
        for name, array in arrays.items():
            if array.dtype != (wanted := tensors.numpy_dtype(tensors.dtype_of(self._inputs[name]))):
                raise Error(f"the input {name!r} must be {wanted}, not {array.dtype}")
        return arrays

    def _function(self, arrays: Arrays) -> _Imported:
        while True:
            try:
                return self._import(arrays)
            except Unfolded as unfolded:
                if more := self._inputs.keys() & set(unfolded.inputs):
                    self._folded |= more
                elif self._needs_sizes:
                    raise
                self._needs_sizes |= not more

    def _import(self, arrays: Arrays) -> _Imported:
        values = {name: x for name, x in arrays.items() if name in self._folded}
        shapes = {name: x.shape for name, x in arrays.items() if self._needs_sizes}
        key = (*((name, x.shape, x.tobytes()) for name, x in values.items()), *shapes.values())
        if key not in self._functions:
            module, outputs = models.convert(self._model, values, shapes, is_exact=True)
            remember(self._functions, key, (compile(module), outputs))
        return self._functions[key]


class Backend(base.Backend):
    """The device is `CUDA`, `CUDA:N`, or `CPU` for the interpreter; by default the GPU, if there is one."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        gpu = re.fullmatch(r"CUDA(?::([0-9]{1,3}))?", device)
        return device == "CPU" or (gpu is not None and int(gpu[1] or 0) < torch.cuda.device_count())

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str | None = None, **kwargs: Any) -> bool:
        with contextlib.suppress(Error):
            return bool(cls.prepare(model, device))
        return False

    @classmethod
    def prepare(cls, model: ModelProto, device: str | None = None, **kwargs: Any) -> Prepared:
        if not isinstance(model, ModelProto):
            raise Error(f"the backend takes an onnx.ModelProto, not a {type(model).__name__}; dnnc.load takes a path")
        if device is not None and not cls.supports_device(str(device)):
            raise Error(f"there is no device {device!r} here; the backend takes CPU, or CUDA and CUDA:N for a GPU")
        return Prepared(model, default_device() if device is None else torch.device(device.lower()))

    @classmethod
    def run_model(cls, model: ModelProto, inputs: Any, device: str | None = None, **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str | None = None, outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise Error(f"the node takes {len(names)} input(s), not {len(inputs)}")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        types = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", types, outputs), opset_imports=[opset])
        return cls.run_model(model, arrays, device)
