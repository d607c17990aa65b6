"""Functions to text that parses back to them, and graphs to text for people."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence

from dnnc.ir.expr import Expr
from dnnc.ir.graph import Graph, Map, Node, topological
from dnnc.ir.groups import Group
from dnnc.ir.program import Argument, Call, Function, FunctionName, Item, Name, Statement, Type, Word


def print_function(function: Function) -> str:
    parameters = ", ".join(f"{print_item(p.name)}: {print_type(p.type)}" for p in function.parameters)
    body = [*map(_statement, function.statements), f"return {_items(function.returns)}"]
    return "\n  ".join([f"func {print_item(function.name)}({parameters}) {{", *body]) + "\n}\n"


def print_type(declared: Type) -> str:
    text = str(declared.dtype or "")
    text += "" if declared.dims is None else f"[{', '.join(map(str, declared.dims))}]"
    text += f"{{{declared.layout.tag}}}" if declared.layout else ""
    return f"{text} on {declared.engine}".lstrip() if declared.engine else text


def print_item(item: Item | tuple[Item, ...]) -> str:
    if isinstance(item, tuple):
        return f"[{_items(item)}]"
    if isinstance(item, Expr):
        return f"({item})".replace("//", "/")  # two would start a comment
    if not isinstance(item, Name):
        return str(item).lower()
    if isinstance(item, Word):
        return item.text
    sigil = "@" if isinstance(item, FunctionName) else "%"
    return sigil + (item.text if re.fullmatch(r"[A-Za-z0-9_]+", item.text) else json.dumps(item.text))


def _items(items: Iterable[Item]) -> str:
    return ", ".join(map(print_item, items))


def _statement(statement: Statement) -> str:
    text = f"{_items(statement.results)} = {' |> '.join(map(_call, statement.calls))}"
    return f"{text} : {declared}" if (declared := print_type(statement.type)) else text


def _call(call: Call) -> str:
    return f"{call.op.text}({', '.join(map(_argument, call.arguments))})"


def _argument(argument: Argument) -> str:
    return (f"{argument.keyword} = " if argument.keyword else "") + print_item(argument.value)


def print_graph(graph: Graph, named: bool = True) -> str:
    """Without names, two graphs that compute the same thing in the same way give the same text."""
    labels = label_nodes([*graph.inputs, *graph.nodes()], named)
    roots = [output.node for output in graph.outputs]
    inputs = ", ".join(f"{labels[node]}: {print_shaped(node)}" for node in graph.inputs)
    body = [*print_nodes(roots, set(graph.inputs), labels), f"return {', '.join(labels[root] for root in roots)}"]
    return "\n  ".join([f"graph({inputs}) {{", *body]) + "\n}\n"


def print_groups(groups: Sequence[Group]) -> str:
    labels = label_nodes(node for group in groups for node in group.nodes())
    texts = []
    for group in groups:
        read = dict.fromkeys(element.node for element in group.reads)
        written = [element.node for element in group.writes]
        loops = "".join(f" over {[axis.extent for axis in axes]}" for axes in (group.kept, *group.spaces.values()))
        head = f"group({', '.join(f'{labels[node]}: {print_shaped(node)}' for node in read)}){loops} {{"
        body = [*print_nodes(written, read, labels), f"store {', '.join(labels[node] for node in written)}"]
        texts.append("\n  ".join([head, *body]) + "\n}\n")
    return "\n".join(texts)


def label_nodes(nodes: Iterable[Node], named: bool = True) -> dict[Node, str]:
    labels: dict[Node, str] = {}
    for node in nodes:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", node.name) + "." if named and node.name else ""
        labels.setdefault(node, f"%{stem}{len(labels)}")
    return labels


def print_nodes(roots: Iterable[Node], leaves: Container[Node], labels: Mapping[Node, str]) -> list[str]:
    lines = []
    for node in topological(roots, leaves):
        if node not in leaves:
            attributes = {} if isinstance(node, Map) else node.attributes()
            arguments = [labels[operand] for operand in node.operands]
            arguments += [f"{key} = {_attribute(value)}" for key, value in attributes.items()]
            lines.append(f"{labels[node]} = {print_op(node)}({', '.join(arguments)}) : {print_shaped(node)}")
    return lines


def _attribute(value: object) -> str:
    if isinstance(value, Graph):
        return print_graph(value, named=False).rstrip().replace("\n", "\n  ")
    return str(list(value) if isinstance(value, tuple) else getattr(value, "__name__", value))


def print_op(node: Node) -> str:
    return node.op if isinstance(node, Map) else type(node).__name__.lower()


def print_shaped(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"
