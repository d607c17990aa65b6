"""rnn."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.frontends.benchdnn.attributes import math_mode
from dnnc.frontends.benchdnn.options import real
from dnnc.frontends.benchdnn.problem import Invalid
from dnnc.frontends.benchdnn.sizes import Dims, Settings
from dnnc.frontends.benchdnn.writer import Writer, op, plain_tag
from dnnc.ir.layouts import parse_layout


@dataclass(frozen=True)
class _Cell:
    op: str
    gates: int
    resets_late: bool = False
    attends: bool = False


_CELLS = {
    **{"vanilla_rnn": _Cell("rnn", 1), "vanilla_lstm": _Cell("lstm", 4)},
    **{"vanilla_gru": _Cell("gru", 3), "lbr_gru": _Cell("gru", 3, resets_late=True)},
    **{"vanilla_augru": _Cell("gru", 3, attends=True), "lbr_augru": _Cell("gru", 3, resets_late=True, attends=True)},
}
_DIRECTIONS = {
    **{name: name for name in ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")},
    **{"concat": "bidirectional_concat", "sum": "bidirectional_sum"},
}
_ACTIVATIONS = {"undef": None, "relu": "relu", "tanh": "tanh", "logistic": "logistic"}
_SCALINGS = {"none": False, "common": False, "per_oc": True}
_ARGUMENTS = {
    **{"src_layer": "x", "wei_layer": "w_layer", "wei_iter": "w_iter", "bias": "bias", "src_iter": "h0"},
    **{"src_iter_c": "c0", "wei_peephole": "peephole", "wei_proj": "projection", "attention": "attention"},
}
_RESULTS = ("dst_layer", "dst_iter", "dst_iter_c")
_RELU_SLOPE = 0.9
"""benchdnn's."""


def rnn(w: Writer) -> None:
    cell, way = (
        w.choice("alg", _CELLS, "vanilla_rnn"),
        w.choice("direction", _DIRECTIONS, "left2right", "unidirectional_"),
    )
    dims = _shapes(w, cell, way)
    _describe(w, cell, dims)
    w.choice("skip-nonlinear", dict.fromkeys(["false", "0"]), "false")
    activation, overwrites = w.choice("activation", _ACTIVATIONS, "relu", "eltwise_"), w.letters("flags", "O")
    options: dict[str, object] = {"direction": way, "fpmath": math_mode(w)[0]}
    if cell.op == "rnn":
        if activation is None:
            raise Invalid("VANILLA_RNN needs an activation")
        options |= {"activation": activation, "alpha": _RELU_SLOPE if activation == "relu" else None}
    options |= {"linear_before_reset": cell.resets_late or None} | _quantization(w, dims)
    given = {name: w.input(name, dims[name], span=_span(w, name, dims)) for name in _ARGUMENTS if w.has(name)}
    operands = {_ARGUMENTS[name]: value for name, value in given.items()}
    if "attention" in given and not w.is_float("attention"):
        operands["attention"] = w.let("share", op("div", given["attention"], 255))
    own = dict(zip(_RESULTS, ["y", "h", "c"][: 2 + (cell.op == "lstm")], strict=False))
    # A sum of two directions' bytes saturates, as in oneDNN.
    w.let(" ".join(own.values()), op(cell.op, **operands, **options), w.dtype("src_layer"))
    results = {name: f"%{value}" for name, value in own.items() if w.has(name)}
    if w.direction("DW", "FWD_I", "prop").is_forward:
        for name, value in results.items():
            w.output(name, _as_stored(w, name, value, way), dims[name])
        return
    seeds = {value: w.input(f"diff_{name}", dims[name]) for name, value in results.items()}
    for name, chain in zip(given, w.gradients(seeds, list(given.values())), strict=True):
        old = None
        if not overwrites and name.startswith(("wei", "bias")):
            memory = w.memory(f"diff_{name}")
            w.assume(f"old_diff_{name}", memory.dtype, memory.tag, memory.strides)
            chain += f" |> {op('accumulate', old := w.input(f'old_diff_{name}', dims[name]))}"
        w.output(f"diff_{name}", chain, dims[name], over=old)


def _shapes(w: Writer, cell: _Cell, way: str) -> dict[str, Dims]:
    sizes = Settings(w, "sic slc dhc dic l t")
    layers, steps = (w.integer(name) or sizes.get(name, 1) for name in "lt")
    state = sizes.get("sic")
    source, hidden = sizes.get("slc", 0) or state, sizes.get("dhc", 0) or state
    result, is_projected = sizes.get("dic", 0) or hidden, w.flag("with-projection") or w.has("wei_proj")
    rules = {
        "only an LSTM has peepholes or a projection": cell.op == "lstm"
        or not (is_projected or w.flag("with-peephole")),
        "without a projection, dic must equal dhc": is_projected or result == hidden,
        "with several layers, slc must equal dic": layers == 1 or source == result,
        "with several steps, sic must equal dic": steps == 1 or state == result,
        "in a GRU, sic must equal dic": cell.op != "gru" or state == result,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Invalid(broken[0])
    stack, batch = [layers, 2 if way.startswith("bi") else 1], sizes.batch
    return {
        "src_layer": [steps, batch, source],
        "attention": [steps, batch, 1],
        "dst_layer": [steps, batch, result * (2 if way.endswith("concat") else 1)],
        "src_iter": [*stack, batch, state],
        "dst_iter": [*stack, batch, result],
        "src_iter_c": [*stack, batch, hidden],
        "dst_iter_c": [*stack, batch, hidden],
        "wei_layer": [*stack, source, cell.gates, hidden],
        "wei_iter": [*stack, state, cell.gates, hidden],
        "wei_peephole": [*stack, 3, hidden],
        "wei_proj": [*stack, hidden, result],
        "bias": [*stack, cell.gates + cell.resets_late, hidden],
    }


def _describe(w: Writer, cell: _Cell, dims: dict[str, Dims]) -> None:
    """`--cfg` is a float type, with f32 after it for the bias and `c`; or those of h0, x, h and y."""
    cfg = w.text("cfg", "f32")
    if floats := re.fullmatch(r"(f32|bf16|f16)(f32)?", cfg):
        state = data = last = result = weights = floats[1]
        rest, projection = floats[2] or data, "f32"
    elif integers := re.fullmatch(r"(f32|[su]8)([su]8)(\1)(f32|\2)", cfg):
        (state, data, last, result), weights, rest, projection = integers.groups(), "s8", "f32", "s8"
    else:
        raise Error(f"dnnc cannot honour --cfg={cfg}; it knows those such as f32, bf16f32 and u8u8u8f32")
    source_tag, weight_tag, result_tag = w.each("tag", "any", 3)
    types = {
        **{"src_layer": (data, source_tag), "dst_layer": (result, result_tag), "bias": (rest, "abx")},
        **{"src_iter": (state, "abx"), "dst_iter": (last, "abx")},
        **{"wei_layer": (weights, weight_tag), "wei_iter": (weights, weight_tag)},
        **({"src_iter_c": (rest, "abx"), "dst_iter_c": (rest, "abx")} if cell.op == "lstm" else {}),
        **({"wei_peephole": ("f32", "abx")} if w.flag("with-peephole") else {}),
        **({"wei_proj": (projection, "abx")} if w.flag("with-projection") else {}),
    }
    is_dense = w.flag("trivial-strides", True)
    for name, (dtype, tag) in types.items():
        is_spread = not is_dense and name.startswith(("src", "dst")) and tag != "any"
        strides = _spread(dims[name], tag, 0 if name.endswith("layer") else -2) if is_spread else ""
        w.describe(
            f"{name} diff_{name}", [dtype, "f32"], [tag, "any" if name.startswith("wei") else tag], [strides, ""]
        )
    # Logs leave these out.
    for side in ("src", "dst"):
        if cell.op == "lstm" and w.has(f"{side}_iter"):
            w.assume(f"{side}_iter_c", "f32")
    if cell.attends:
        w.assume("attention", w.dtype("src_layer") if w.is_float("src_layer") else "u8")
        w.assume("diff_attention", "f32")


def _spread(dims: Dims, tag: str, place: int) -> str:
    """Strides with a gap of one element after each run of the dim at this place in memory."""
    order, strides, step = parse_layout(plain_tag(tag, len(dims))).order, [0] * len(dims), 1
    for dim in order[::-1]:
        strides[dim] = step + (dim == order[place])
        step = strides[dim] * dims[dim]
    return "x".join(map(str, strides))


def _span(w: Writer, name: str, dims: dict[str, Dims]) -> tuple[float, float] | None:
    """Weights that keep the states from growing."""
    if not w.is_float(name) or not name.startswith(("wei", "attention")):
        return None
    return (0, 1) if name == "attention" else (-(bound := _bound(dims[name])), bound)


def _bound(weights: Dims) -> float:
    return 1 / math.sqrt(max(weights[2], 1))


def _quantization(w: Writer, dims: dict[str, Dims]) -> dict[str, object]:
    per_gate, per_column = (w.choice(name, _SCALINGS, "none") for name in ("scaling", "scaling-proj"))
    if w.is_float("src_layer"):
        return {}
    scale, _, shift = w.text("rnn_data_qparams", f"64:{128 * (w.dtype('src_layer') == 'u8')}").strip(";").partition(":")
    if not (steps := real(scale, "the data's scale")):
        raise Error("the data's scale cannot be 0")
    found: dict[str, object] = {
        "data_scale": w.constant("data_scale", 1 / steps),
        "data_zero_point": w.constant("data_zero_point", real(shift, "the data's shift")),
    }
    for name, weights, varies in ("weight_scale", "wei_layer", per_gate), ("projection_scale", "wei_proj", per_column):
        if w.has(weights):
            w.assume(name, "f32")
            largest = _bound(dims[weights]) / 128
            found[name] = w.input(name, dims[weights][3:] if varies else [], span=(largest / 2, largest))
    return found


def _as_stored(w: Writer, name: str, value: str, way: str) -> str:
    is_coded = name == "dst_layer" or (
        name == "dst_iter" and not w.is_float("src_iter" if w.has("src_iter") else "src_layer")
    )
    if not is_coded or w.is_float("src_layer") or not w.is_float(name):
        return op("reorder", value)
    is_doubled = name == "dst_layer" and way.endswith("sum")
    offset = w.let("two_zero_points", op("mul", "%data_zero_point", 2)) if is_doubled else "%data_zero_point"
    return op("dequantize", value, "%data_scale", offset)
