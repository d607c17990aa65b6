"""Prints ops.md from the primitives' signatures and docstrings."""

import inspect
import itertools
import typing

from dnnc.ir.printer import print_item
from dnnc.primitives import PRIMITIVES

HEAD = """# Ops

Written by `make docs` from the primitives' docstrings. Where one is silent, oneDNN 3's definition holds.
"""


def parameter_text(parameter):
    if parameter.default is parameter.empty:
        return parameter.name + "..." * (parameter.kind is parameter.VAR_POSITIONAL)
    if parameter.default is None:
        return f"{parameter.name}?"
    return f"{parameter.name} = {print_item(parameter.default)}"


def row(primitive):
    parameters = primitive.signature.parameters.values()
    meaning = " ".join(inspect.getdoc(primitive.define).split())
    for parameter in parameters:
        if typing.get_origin(parameter.annotation) is typing.Literal:
            meaning += f" `{parameter.name}` is one of `{' '.join(typing.get_args(parameter.annotation))}`."
    cells = f"`{primitive.name}({', '.join(map(parameter_text, parameters))})`", meaning
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


print(HEAD, end="")
for module, primitives in itertools.groupby(PRIMITIVES.values(), lambda primitive: inspect.getmodule(primitive.define)):
    print(f"\n## {module.__name__.rpartition('.')[2]}\n\n{inspect.getdoc(module)}\n\n| op | meaning |\n| --- | --- |")
    print("\n".join(map(row, primitives)))
