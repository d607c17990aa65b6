"""The hypothesis strategy for a whole case: a program, and how it is called."""

import contextlib
import math
from dataclasses import dataclass

import hypothesis
from differential import products, recurrences, steps
from differential.programs import Draft, Program, Unfit
from hypothesis import strategies as st

LIGHT = (steps.unary, steps.binary, steps.binary, steps.view, steps.view, steps.reduce, steps.softmax, steps.norm)
RARE = (steps.quantize, steps.concat, steps.gather, steps.draw_at_random, steps.add_positions)
SLIDING = (steps.lrn, steps.pool, steps.pool, steps.resample, products.conv, products.conv)
HEAVY = (products.matmul, products.matmul, products.attention, recurrences.layer, recurrences.scan)
ANY = LIGHT * 3 + RARE * 2 + SLIDING + HEAVY
ROWS = (steps.softmax, steps.reduce, steps.norm)

# A schedule's rarer forms need certain shapes, so a case starts with a step and sizes that suit each other.
# Each has the choices for every dim, or None for any shape.
OPENINGS = (
    *[(ANY, None)] * 5,
    (ROWS, [(2, 1, 3), (4200, 4099, 8200)]),
    (ROWS, [(2, 1), (300, 700, 1031), (3, 8, 12)]),
    (ROWS, [(33, 3, 50), (7, 2, 1), (5, 19, 49, 96)]),
    ((steps.norm,), [(2, 3), (4, 6, 24), (9, 16), (15, 16, 31)]),
    *[(SLIDING, [(1, 2), (3, 4, 8, 16, 19), (5, 8, 13), (7, 8, 16)])] * 3,
    ((products.matmul,), [(5, 1, 19, 64, 130), (16, 7, 49, 64)]),
    ((products.matmul,), [(2, 1), (3, 16), (130, 256, 300)]),
    *[((products.attention,), [(1, 2), (1, 2), (5, 1, 19, 64, 70), (16, 8, 5, 24, 32)])] * 2,
    ((recurrences.layer,), [(2, 1, 3), (2, 1, 5, 19), (8, 3, 19, 32)]),
    ((recurrences.scan,), [(3, 2, 19, 70), (2, 1, 5), (8, 3, 19, 40)]),
)
LARGE_OPENINGS = (
    ((products.matmul,), [(64, 200, 512, 1024), (64, 80, 256, 1024)]),
    ((products.conv,), [(1, 8), (16, 32, 64, 96), (14, 28), (14, 28)]),
    *[((products.attention,), [(1, 2), (2, 4), (128, 200, 1024), (32, 64, 80, 96, 128)])] * 3,
    ((recurrences.layer,), [(3,), (16, 64), (64, 128)]),
)
STORED = ("f16", "bf16", "s8", "u8", "s32", "s64", "f64", "f8_e4m3", "f8_e5m2", "bool", "s4", "u4")


@dataclass(frozen=True)
class Case:
    program: Program
    values: int
    """Seeds the tensors."""
    strides: int
    """Seeds their strides and alignments. At 0 they are as declared."""
    configs: int
    """Seeds the choice among the legal configs. At 0 they are the defaults."""
    multiprocessors: int | None
    """Fewer than the GPU has give small tensors the forms that large ones get."""
    variant: str
    """The kernels may be those for sm_80, for 64-bit offsets, or for named dims of up to four times the size."""
    is_special: bool
    call: str

    def __repr__(self):
        given = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "program")
        return f"{self.program}dims={self.program.dims}, kinds={self.program.parameters}\n{given}"


def first_value(draft, sizes):
    shape = [draft.pick(choices) for choices in sizes] if sizes else draft.shape(draft.pick(range(1, 6)))
    draft.most_elements = max(draft.most_elements, (math.prod(shape) + 1) // 2)
    draft.named = {size: f"N{size}" for size in shape if size > 1 and draft.sometimes(4)}
    draft.program.dims = {name: size for size, name in draft.named.items()}
    stored = draft.pick(["s8", "u8", "s32", "f8_e5m2"]) if draft.sometimes(10) else None
    draft.values.append(draft.parameter(shape, stored))
    return draft.values[0]


def stored_result(draft, x):
    dtype = draft.pick(STORED) if draft.sometimes(2) else draft.pick(draft.floats)
    scale = {"s4": 3, "u4": 3}.get(dtype, 20 if dtype[0] in "su" else 1)
    with contextlib.suppress(Unfit):
        return draft.statement(f"mul({x}, {scale})", dtype + draft.layout(x.shape, dtype))
    return draft.statement(f"reorder({x})", "")


@st.composite
def cases(draw, is_large=False):
    """Large ones are for compiling only."""
    draft = Draft(draw, 1 << 22 if is_large else 12000)
    choices, sizes = draft.pick(LARGE_OPENINGS if is_large else OPENINGS)
    latest = first_value(draft, sizes)
    if draft.sometimes(3):
        with contextlib.suppress(Unfit):
            latest = draft.pick(steps.SHAPE_KEEPING)(draft, latest)
    for _ in range(draft.pick([1, 2] if is_large else [1, 2, 3] if sizes else [1, 2, 3, 4, 5, 6])):
        for _ in range(3):
            with contextlib.suppress(Unfit):
                x = draft.pick(draft.values[::-1]) if choices is ANY and draft.sometimes(5) else latest
                latest = draft.pick(choices)(draft, x)
                break
        choices = ANY
    results = [latest, *(draft.pick(draft.values) for _ in range(draft.pick([0, 0, 1, 2])))]
    results = [stored_result(draft, x) if x is draft.values[0] or draft.sometimes(3) else x for x in results]
    program = draft.finish(list(dict.fromkeys(x.name for x in results)))
    return Case(
        program,
        values=draft.pick(range(99)),
        strides=draft.pick(range(99)) * draft.sometimes(2),
        configs=draft.pick(range(99)) * bool(draft.pick(range(6))),
        multiprocessors=draft.pick([None, 6, 20]),
        variant=draft.pick(["plain"] * 4 + ["sm_80", "wide", "general", "general"]),
        is_special=draft.sometimes(4),
        call=draft.pick(["plain", "unfused", "out", "bound", "gradient", "gradient", "gradient"]),
    )


def for_case(number, check, shrinks=False, is_large=False):
    """Calls `check` with the case of that number, and if it fails and `shrinks`, with ever simpler ones.

    One long hypothesis run would spend most of its examples on mutations of a few, and could not be dealt out to
    processes. So each number seeds a run of its own, of the simplest example, which is skipped, and a random one.
    """
    drawn = []

    @hypothesis.seed(number)
    @hypothesis.settings(
        max_examples=2,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(is_large))
    def run(case):
        drawn.append(case)
        if len(drawn) > 1:
            check(case)

    run()
