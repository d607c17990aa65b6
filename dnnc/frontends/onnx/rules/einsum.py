"""`Einsum`, as matrix products from left to right."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from dnnc.errors import Error
from dnnc.frontends.onnx.rules.moves import expanded, positions
from dnnc.frontends.onnx.rules.products import matmul
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.expr import Shape, product
from dnnc.ir.views import replaced


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def extents(self, labels: Sequence[str]) -> Shape:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def arranged(self, *groups: Sequence[str]) -> Value:
        """With a dim for each group of labels."""
        ordered = self.value.transpose(*(self.labels.index(label) for group in groups for label in group))
        return ordered.reshape(*(product(self.extents(group)) for group in groups))

    def only(self, wanted: Container[str]) -> _Term:
        """The diagonal along a repeated label, and the sum along one that is not wanted."""
        x, labels = self
        for dim in reversed(range(x.rank)):
            if (first := labels.index(labels[dim])) < dim:
                index = positions(x, first)
                index = index.reshape(*[1] * first, *index.shape)
                x = x.op("gather", index, axis=dim).reshape(*replaced(x.shape, dim))
        labels = list(dict.fromkeys(labels))
        if summed := [dim for dim, label in enumerate(labels) if label not in wanted]:
            x = reduced(x, "sum", summed, keep=False)
        return _Term(x, [label for label in labels if label in wanted])


def _labels(subscripts: str, dotted: int) -> list[str]:
    """The dims under an ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = subscripts.partition("...")
    return [*before, *(str(n) for n in range(-dotted, 0) if dots), *after]


def _product(a: _Term, b: _Term, wanted: Container[str]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    stack, depth = [x for x in shared if x in wanted], [x for x in shared if x not in wanted]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    for term, other in ((a, b), (b, a)):
        shape = [other.extents([label])[0] if label in depth else 1 for label in term.labels]
        a, b = b, term._replace(value=expanded(term.value, shape))
    each = [[label] for label in stack]
    y = matmul(a.arranged(*each, rows, depth), b.arranged(*each, depth, columns))
    return _Term(y.reshape(*y.shape[:-2], *a.extents(rows), *b.extents(columns)), [*stack, *rows, *columns])


@rule_for("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    given, arrow, output = equation.replace(" ", "").partition("->")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in [*given.split(","), output]):
        raise Error(f"{equation!r} is no equation")
    dotted = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, given.split(","), strict=True)]
    terms = [_Term(x, _labels(text, n)) for x, text, n in zip(operands, given.split(","), dotted, strict=True)]
    single = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    labels = _labels(output if arrow else f"...{single}", max(dotted))
    result, *others = terms
    while others:
        term, *others = others
        later = {*labels, *(label for other in others for label in other.labels)}
        result = _product(result.only({*later, *term.labels}), term.only({*later, *result.labels}), later)
    return result.only(labels).arranged(*([label] for label in labels)).to(operands[0].dtype)
