"""Runs a case, and fails if anything about it is wrong."""

import functools
from pathlib import Path

import torch
from differential.configs import choosing
from differential.envelope import Noisy, assert_among
from differential.meaning import Unrounded, meaning, statement_by_statement
from differential.memory import Memory
from differential.tensors import Tensors, trainable
from support import DEVICE

import dnnc
from dnnc.api.arguments import bind_dims
from dnnc.cli.options import Problem
from dnnc.ir import expr
from dnnc.ir.graph import Blend, Scan
from dnnc.passes.differentiate import Derivative
from dnnc.passes.expand import expand


def check(case):
    """Gives the configs that ran."""
    module, memory = dnnc.parse(str(case.program)), Memory(DEVICE)
    assert dnnc.parse(str(module)) == module
    assert str(dnnc.parse(str(module))) == str(module)
    with choosing(case) as chosen, memory.guarding():
        call = Call(case, dnnc.compile(module), Tensors(case, memory))
        results = getattr(call, case.call)()
        memory.assert_untouched()
        assert_among(functools.partial(call.expected, Noisy), results, "result")
        if not case.is_special:
            assert_among(
                functools.partial(call.expected, Unrounded),
                meaning(case.program, call.on_host),
                "meaning",
                by_value=True,
            )
    return chosen


class Call:
    """Each way to call is a method, which gives the results."""

    def __init__(self, case, function, tensors):
        self.case, self.function, self.tensors = case, function, tensors
        stored = Problem(Path(), function, case.program.dims).stored_inputs()
        kinds = zip(stored, case.program.parameters.values(), strict=True)
        self.inputs = [tensors.input(x, x.shape, kind, x.order) for x, kind in kinds]
        self.on_host = [x.detach().cpu() for x in self.inputs]
        self.graph, self.sizes = function.specialize(self.inputs, bind_dims(function.parameters, self.inputs))

    def expected(self, evaluator, run):
        return evaluator(self.sizes, run)(self.graph, self.on_host)

    def plain(self):
        return self.function.run(self.inputs)

    def out(self):
        outs = [self.tensors.empty(y.node, self._shape(y.node), y.order) for y in self.graph.outputs]
        self.function.run(self.inputs, outs)
        return outs

    def bound(self):
        names = [parameter.name.text for parameter in self.function.parameters]
        function = self.function.bind(**dict(zip(names[1:], self.inputs[1:], strict=True)))
        for copy in function.with_bound(self.inputs[:1])[1:]:
            self.tensors.memory.allow(copy)
        return function.run(self.inputs[:1])

    def unfused(self):
        """Each statement as a program of its own must give what the whole may, or what it may alone."""

        def alone(run):
            def evaluate(module, operands):
                return Noisy({}, run)(expand(module.entry, self.case.program.dims), operands)

            return statement_by_statement(self.case.program, self.on_host, evaluate)

        results = statement_by_statement(self.case.program, self.inputs, lambda piece, xs: dnnc.compile(piece).run(xs))
        assert_among(lambda run: alone(run) if run % 2 else self.expected(Noisy, run), results, "unfused result")
        return self.plain()

    def gradient(self):
        floats = trainable(self.inputs)
        wanted = [at for at in floats if self.tensors.choice([True, True, True, False])] or floats
        derivative = Derivative(self.graph, wanted)
        results = self.function.run([x.requires_grad_(at in wanted) for at, x in enumerate(self.inputs)])
        # How far a NaN spreads backwards through masked tiles and steps depends on the form.
        has_masks = any(isinstance(node, Blend | Scan) for node in self.graph.nodes())
        may_have_nan = self.case.is_special or not all(y.double().isfinite().all() for y in results)
        if not (seeded := derivative.differentiable) or (has_masks and may_have_nan):
            return results
        seeded = [at for at in seeded if self.tensors.choice([True, True, False])] or seeded
        cotangents = [self.tensors.input(self.graph.outputs[at].node, results[at].shape) for at in seeded]
        gradients = torch.autograd.grad([results[at] for at in seeded], [self.inputs[at] for at in wanted], cotangents)
        backward, cotangents = derivative.backward(seeded, [None] * len(wanted)), [x.cpu() for x in cotangents]

        def expected(evaluator, run):
            values = [*self.on_host, *evaluator(self.sizes, run)(derivative.forward, self.on_host)]
            return evaluator(self.sizes, run)(backward, [*(values[at] for at in derivative.saved), *cotangents])

        assert_among(functools.partial(expected, Noisy), gradients, "gradient")
        if not self.case.is_special and (theirs := self._by_pytorch(wanted, seeded, cotangents)):
            assert_among(functools.partial(expected, Unrounded), theirs, "PyTorch's gradient", by_value=True)
        return results

    def _by_pytorch(self, wanted, seeded, cotangents):
        leaves = [x.double().requires_grad_() if at in wanted else x for at, x in enumerate(self.on_host)]
        results = meaning(self.case.program, leaves)
        pairs = [
            (results[at], x.double()) for at, x in zip(seeded, cotangents, strict=True) if results[at].requires_grad
        ]
        if not pairs or not all(y.isfinite().all() for y in results):
            return None
        ys, cotangents = zip(*pairs, strict=True)
        return torch.autograd.grad(ys, [leaves[at] for at in wanted], cotangents, materialize_grads=True)

    def _shape(self, node):
        return [expr.evaluate(size, self.sizes) for size in node.shape]
