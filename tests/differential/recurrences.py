"""Steps with a recurrence: oneDNN's layers, and `scan` over a random cell."""

from differential.products import fpmath
from differential.programs import Unfit, options

DIRECTIONS = ("left2right", "right2left", "bidirectional_concat", "bidirectional_sum")
AFFINE = (
    "logistic(%x) |> mul({h}) |> add(%x)",
    "mul({h}, 0.5) |> sub(%x)",
    "tanh(%x) |> mul({h}) |> add(%row)",
    "select({h}, %x, %resets) |> add(%x) |> mul(0.9)",
)
ELEMENTWISE = ("add({h}, %x) |> tanh()", "mul({h}, %row) |> max(%x) |> logistic()", "dropout({h}, %seed, p = 0.2)")
MIXING = (
    "matmul({h}, %square) |> add(%x) |> tanh()",
    "matmul({h}, %square) |> logistic() |> mul({h}) |> add(%x)",
    "matmul(%x, %square) |> add({h}) |> tanh()",
    "add({h}, %x) |> layer_norm(scale = %row, eps = 0.1)",
    "add({h}, %x) |> softmax(axis = 1)",
    "reduce({h}, kind = mean, axes = [1]) |> add(%x) |> sin()",
    "concat({h}, %x, axis = 1) |> matmul(%tall) |> tanh()",
)


def sequence(draft, x, most_steps):
    x = draft.with_rank(x, 3, 3)
    if x.shape[1] > 70 or x.shape[2] > 130:
        raise Unfit
    if x.shape[0] > most_steps:
        x = draft.statement(f"slice({x}, axis = 0, stop = {most_steps})", "")
    return x if x.dtype.is_float and x.dtype.bits > 8 else draft.statement(f"tanh({x})")


def lengths(draft, x):
    return draft.parameter(x.shape[1:2], "s32", (0, x.shape[0])) if draft.sometimes(3) else None


def layer(draft, x):
    x, op, direction = (
        sequence(draft, x, 3),
        draft.pick(["rnn", "gru", "lstm"]),
        draft.pick(DIRECTIONS[:1] + DIRECTIONS),
    )
    steps, batch, channels = x.shape
    stack = [1 + draft.sometimes(6), 1 + direction.startswith("bi")]
    gates, hidden = (
        {"rnn": 1, "gru": 3, "lstm": 4}[op],
        channels if stack[0] > 1 else draft.pick([8, 3, 19, 32, 40, 70]),
    )
    width, given, floats = hidden, {"direction": direction, "lengths": lengths(draft, x)}, str(x.dtype)

    def maybe(*shape):
        return draft.parameter([*stack, *shape], floats, 0.5) if draft.sometimes(2) else None

    if draft.sometimes(8):
        scale, zero_point = draft.parameter([], "f32", (0.01, 0.03)), draft.parameter([], "s32", (0, 7))
        x = draft.statement(f"quantize({x}, {scale}, {zero_point})", draft.pick(["s8", "u8"]))
        weight_scale = draft.parameter(draft.pick([[], [gates, hidden]]), "f32", (0.001, 0.003))
        given |= {"data_scale": scale, "data_zero_point": zero_point, "weight_scale": weight_scale}
    else:
        given["fpmath"] = fpmath(draft)
    if op == "lstm":
        if x.dtype.is_float and stack[0] == 1 and draft.sometimes(4):
            width = draft.size(19)
            given["projection"] = draft.parameter([*stack, hidden, width], floats, 0.2)
        given |= {"c0": maybe(batch, hidden), "peephole": maybe(3, hidden)}
    if op == "gru":
        given["linear_before_reset"] = draft.sometimes(2)
        given["attention"] = draft.parameter([steps, batch, 1], floats, (0.0, 1.0)) if draft.sometimes(4) else None
    if op == "rnn":
        given["activation"] = draft.pick(["tanh", "relu", "logistic"])
    given |= {"bias": maybe(gates + given.get("linear_before_reset", 0), hidden), "h0": maybe(batch, width)}
    stored = floats if x.dtype.is_float else "s8"
    w, r = (draft.parameter([*stack, n, gates, hidden], stored, round(n**-0.5, 3)) for n in (channels, width))
    return draft.statement(f"{op}({x}, {w}, {r}{options(**given)})", "", 2 + (op == "lstm"))


def scan(draft, x):
    choices = draft.pick([AFFINE, AFFINE, AFFINE + ELEMENTWISE, MIXING, MIXING + ELEMENTWISE])
    x = sequence(draft, x, 130 if choices is AFFINE else 4)
    (_, batch, width), dtype = x.shape, str(x.dtype)
    states = [f"%h{at}" for at in range(1 + draft.sometimes(3))]
    body, results = ["%resets = gt(%x, 0) : bool"], []
    for at, h in enumerate(states):
        latest = h if choices is AFFINE or not results or draft.sometimes(2) else results[0]
        for depth in range(1 + draft.sometimes(2)):
            body.append(f"%t{at}{depth} = {draft.pick(choices).format(h=latest)} : {dtype}")
            latest = f"%t{at}{depth}"
        results.append(latest)
    if draft.sometimes(3):
        body.append(f"%output = {draft.pick(choices).format(h=results[-1])} : {dtype}")
        results.append("%output")
    shapes = {"%row": [width], "%square": [width, width], "%tall": [2 * width, width], "%seed": []}
    weights = {
        name: draft.parameter(shape, dtype if shape else "s64", round(width**-0.5, 3) if shape[1:] else 1)
        for name, shape in shapes.items()
        if name in "".join(body)
    }
    declared = [f"{name}: {dtype}[N, {width if weights else 'W'}]" for name in ["%x", *states]]
    declared += [f"{name}: {w.dtype}{w.shape}" for name, w in weights.items()]
    cell, lines = f"@cell{len(draft.program.cells)}", "\n  ".join(body)
    draft.program.cells[cell] = f"func {cell}({', '.join(declared)}) {{\n  {lines}\n  return {', '.join(results)}\n}}\n"
    initial = [draft.parameter([batch, width], dtype) for _ in states]
    tensors = {"inputs": [x], "state": initial, "weights": weights.values()}
    given = {name: f"[{', '.join(map(str, values))}]" for name, values in tensors.items()}
    given |= {"reverse": draft.sometimes(3), "lengths": lengths(draft, x), "fpmath": fpmath(draft)}
    return draft.statement(f"scan({cell}{options(**given)})", "", 1 + len(states))
