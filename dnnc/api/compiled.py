"""`dnnc.compile` and the function that it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch._compile import _disable_dynamo  # unlike the public one, it imports Dynamo only when called
from torch.compiler import is_dynamo_compiling, is_exporting

from dnnc.api import arguments
from dnnc.api.autograd import Differentiated, Trainable
from dnnc.api.calls import CallCache, as_outs
from dnnc.api.specialize import tile_shaping_dims
from dnnc.errors import Error, located, unknown
from dnnc.ir.dtypes import S32, S64
from dnnc.ir.expr import Symbol, Unresolved
from dnnc.ir.graph import Graph
from dnnc.ir.printer import print_graph
from dnnc.ir.program import MAX_RANK, Function, Module
from dnnc.passes.expand import expand
from dnnc.passes.hoist import hoist
from dnnc.runtime import transfer
from dnnc.runtime.call import SHARED_OUTS, Call, Outs
from dnnc.runtime.compiler import Kernel
from dnnc.runtime.executable import Executable
from dnnc.tuning import session

_OUT_IN_AUTOGRAD = "out= takes no part in autograd; leave it out, or call under torch.no_grad()"


def compile(program: Module | Function) -> Compiled:
    """A callable for a function, or for a module's only function or `@main`. Kernels are made at the first call."""
    if not isinstance(program, Module | Function):
        raise Error(
            f"compile takes a module or a function from dnnc.parse or dnnc.load, not a {type(program).__name__}"
        )
    function = program.entry if isinstance(program, Module) else program
    names = {parameter.name.text for parameter in function.parameters}
    return Compiled(function).bind(**{name: x for name, x in function.module.weights.items() if name in names})


@_disable_dynamo
def outside_dynamo(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Breaks torch.compile's graph, so that it does not trace the compiler itself."""
    return function(*args, **kwargs)


def copied_into(out: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """`out=` in PyTorch's graphs, where the custom op changes nothing. Dynamo cannot raise an error itself."""
    outs = [None] * len(results) if out is None else as_outs(out)
    pairs = [(x, y) for x, y in zip(outs, results, strict=False) if x is not None]
    if len(outs) != len(results) or not all(
        isinstance(x, torch.Tensor) and x.shape == y.shape and (x.dtype, x.device) == (y.dtype, y.device)
        for x, y in pairs
    ):
        outside_dynamo(_refuse, "out= needs, for each result, None or a tensor of its shape, dtype and device")
    if any(x is other for at, (x, _) in enumerate(pairs) for other, _ in pairs[:at]):
        outside_dynamo(_refuse, SHARED_OUTS)
    if torch.is_grad_enabled() and pairs and any(x.requires_grad for x in (*results, *(x for x, _ in pairs))):
        outside_dynamo(_refuse, _OUT_IN_AUTOGRAD)
    return [y if x is None else x.copy_(y) for x, y in zip(outs, results, strict=True)]


def _refuse(message: str) -> None:
    raise Error(message)


class Compiled:
    """Call it with tensors, by position or by name. It returns one tensor or a tuple."""

    def __init__(self, function: Function, bound: Mapping[str, torch.Tensor] | None = None) -> None:
        self.function = function
        self.text = "\n".join(map(str, function.with_callees()))
        """The function, after those that it calls."""
        self.kernels: list[Kernel] = []
        """What the last call launched, in order."""
        self._bound = dict(bound or {})
        self.parameters = [parameter for parameter in function.parameters if parameter.name.text not in self._bound]
        """Those that a call must give."""
        fixed = [parameter for parameter in function.parameters if parameter.name.text in self._bound]
        self.bound_dims = arguments.bind_dims(fixed, [self._bound[p.name.text] for p in fixed], partial=True)
        """The named dims that bound tensors fix."""
        self._graphs: dict[Hashable, Graph] = {}
        self._structural_dims: set[str] = set()
        self._executables: dict[Hashable, Any] = {}
        self._constants: dict[Hashable, list[torch.Tensor]] = {}
        self._calls: CallCache[tuple[Call | Differentiated, list[torch.Tensor]]] = CallCache()

    def __repr__(self) -> str:
        return f"<dnnc compiled @{self.function.name.text}({', '.join(p.name.text for p in self.parameters)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function, self._bound)

    def __call__(self, /, *args: torch.Tensor, out: Any = None, **kwargs: torch.Tensor) -> Any:
        tensors: Sequence[torch.Tensor] = args
        if kwargs or len(args) != len(self.parameters):
            tensors = arguments.in_order(self.function, self.parameters, args, kwargs)
        if is_dynamo_compiling() or is_exporting():
            results = copied_into(out, torch.ops.dnnc.call(self.text, self.with_bound(tensors)))
        else:
            results = self.run(tensors, () if out is None else as_outs(out))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, tensors: Sequence[torch.Tensor], outs: Outs = ()) -> Sequence[torch.Tensor]:
        """All the results, from a tensor for each of `parameters`."""
        (call, constants), _ = self._calls.find((), tensors, outs) or self._calls.add(
            (), tensors, outs, self.prepare(tensors, outs)
        )
        self.kernels = call.kernels
        return call.run([*tensors, *constants], outs)

    def bind(self, /, *unnamed: object, **tensors: torch.Tensor) -> Compiled:
        """A function without these parameters. The tensors are copied, and what depends only on them is done once."""
        parameters = {parameter.name.text: parameter for parameter in self.parameters}
        if unnamed:
            raise Error("bind takes its tensors by name", self.function.name.location)
        for name in tensors.keys() - parameters.keys():
            raise unknown("parameter", name, parameters, self.function.name.location)
        arguments.require_tensors([parameters[name] for name in tensors], list(tensors.values()))
        with torch.inference_mode(False):
            return Compiled(self.function, self._bound | {name: x.detach().clone() for name, x in tensors.items()})

    def with_bound(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A tensor for every parameter of the function, from those of a call."""
        given = dict(zip((parameter.name.text for parameter in self.parameters), tensors, strict=True)) | self._bound
        return [given[parameter.name.text] for parameter in self.function.parameters]

    def specialize(
        self, tensors: Sequence[torch.Tensor], dims: Mapping[str, int], dynamic: Set[str] = frozenset()
    ) -> tuple[Graph, dict[Symbol, int]]:
        """The core graph for a tensor for every parameter, bound or not, and the sizes that stay arguments.

        The `dynamic` dims are among those, unless the graph's structure depends on them.
        """
        bound = {dim for p in self.function.parameters if p.name.text in self._bound for dim in p.type.dims or ()}
        constants = {name for name, size in dims.items() if size == 0 or name in bound}
        graph, sizes = self._expand(dims, constants)
        return self._expand(dims, constants | (tile_shaping_dims(graph, tensors, sizes) - dynamic))

    def _expand(self, dims: Mapping[str, int], constants: set[str]) -> tuple[Graph, dict[Symbol, int]]:
        needed = set(self._structural_dims)
        while True:
            values = {name: size for name, size in dims.items() if name in constants | needed}
            try:
                if (key := frozenset(values.items())) not in self._graphs:
                    self._graphs[key] = expand(self.function, values)
                self._structural_dims |= needed
                return self._graphs[key], {Symbol(name): size for name, size in dims.items() if name not in values}
            except Unresolved as unresolved:
                needed |= unresolved.names
            except Error:
                if len(values) == len(dims):
                    raise
                # Sizes that differ as expressions may be equal in this call. Widths go first, and batches last.
                needed.add(next(name for name in _innermost_first(self.function) if name not in values))

    def prepare(
        self, tensors: Sequence[torch.Tensor], outs: Sequence[Any]
    ) -> tuple[Call | Differentiated, list[torch.Tensor]]:
        """A call for tensors like these, and the constants that it takes after them."""
        function, everything = self.function, self.with_bound(tensors)
        arguments.require_tensors(self.parameters, tensors)
        dims = arguments.bind_dims(function.parameters, everything)
        nearby = (x.device for x in (*outs, *self._bound.values()) if isinstance(x, torch.Tensor) and x.is_cuda)
        device = arguments.find_device(self.parameters, tensors, next(nearby, None))
        graph, sizes = self.specialize(everything, dims)
        wanted = tuple(at for at, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled())
        with located(function.name.location):
            arguments.require_no_transform()
            if outs:
                arguments.check_outs(outs, graph.outputs, sizes, device)
                if wanted or (torch.is_grad_enabled() and any(out is not None and out.requires_grad for out in outs)):
                    raise Error(_OUT_IN_AUTOGRAD)
            graph, constants = self._fold_constants(graph, device)
            if (key := (graph, wanted)) not in self._executables:
                self._executables[key] = Trainable(graph, wanted) if wanted else Executable(graph)
            executable, inputs = self._executables[key], [*tensors, *constants]
            if wanted:
                return executable.prepare(inputs, sizes, device), constants
            return executable.prepare(inputs, outs, sizes, device, session.chooser), constants

    def _fold_constants(self, graph: Graph, device: torch.device) -> tuple[Graph, list[torch.Tensor]]:
        """The graph that a call runs, and the tensors that it takes after the call's own."""
        if not self._bound:
            return graph, []
        if graph not in self._graphs:
            self._graphs[graph, "setup"], self._graphs[graph] = hoist(graph, self._bound.keys())
        setup = self._graphs[graph, "setup"]
        if (key := (print_graph(setup, named=False), device)) not in self._constants:
            with torch.inference_mode(False):
                bound = [self._bound[x.name] for x in setup.inputs]
                bound = [tensor if tensor.device == device else transfer.move(tensor, device) for tensor in bound]
                self._constants[key] = bound + Executable(setup).prepare(bound, (), {}, device, session.chooser).run(
                    bound
                )
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # later calls may come on other streams
        return self._graphs[graph], self._constants[key]


def _innermost_first(function: Function) -> list[str]:
    """A name that is a last dim somewhere, but for a list of lengths, is a width; one that always leads is a batch.

    Of equals, later names go first, since weights follow the data.
    """
    depths = dict.fromkeys(reversed(function.dim_names), MAX_RANK)
    for parameter in function.parameters:
        for depth, dim in enumerate(reversed(parameter.type.dims or ())):
            if isinstance(dim, str):
                is_lengths = parameter.type.dtype in (S32, S64) and len(parameter.type.dims or ()) == 1
                depths[dim] = min(depths[dim], depth + is_lengths)
    return sorted(depths, key=depths.__getitem__)
