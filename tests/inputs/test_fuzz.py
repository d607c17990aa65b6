"""Whatever a parser is given, it gives a result or a `dnnc.Error`. `DNNC_FUZZ=100` tries 100 times as many."""

import contextlib
import os
import re
import typing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inputs.samples import BATCH, EXPORT, LOG, PROGRAM
from support import ROOT, program

import dnnc
from dnnc.frontends import benchdnn
from dnnc.ir.dtypes import DTYPES
from dnnc.ir.expr import Expr
from dnnc.ir.graph import Node
from dnnc.ir.layouts import parse_layout
from dnnc.primitives import PRIMITIVES
from dnnc.tuning import store
from dnnc.tuning.winners import read_winners, to_json

TIMES = int(os.environ.get("DNNC_FUZZ", "1"))
NUMBERS = ["0", "1", "2", "3", "-1", "-7", "0.5", "1e999", "nan", "-inf", "4294967296", "9" * 18, "9" * 5000, "٣"]
PROBLEMS = [
    "--conv --dir=BWD_WB --dt=bf16 --stag=aBx8b g2mb2ic4oc4ih5oh3kh3sh2dh0ph1",
    "--deconv --dt=u8:s8:s8 --attr-scales=src:common:0.5+wei:per_oc --attr-zero-points=src:common:2 ic4oc4iw5kw3sw2",
    "--ip --dir=FWD_B --attr-post-ops=sum:0.5:1:f32+linear:2:1+add:f32:per_oc:ab mb2ic3ih2oc4",
    "--matmul --dt=f16:u4:f16 --attr-fpmath=f16:true --attr-scales=wei:per_ocic:f16:2x1 --bia_mask=2 2x4:4x6",
    "--matmul --runtime_dims_masks=1:2 --strides=8x1:1x9: --bia-dt=f32 2x3:3x4",
    "--eltwise --dir=BWD_D --alg=clip --alpha=0 --beta=1 --tag=axb --inplace=true 2x3x4",
    "--binary --alg=add --sdt=f32:s8 --stag=ab:ba 2x3:1x3 --prelu --dir=BWD_DW 2x3:1x3",
    "--reorder --sdt=f32 --ddt=s8 --dtag=ABx4a2b --oflag=s8s8_comp:1 --runtime-dim-mask=0 4x6x2",
    "--concat --axis=1 2x3:2x4 --sum --sdt=f32:f32 --scales=1:2 2x3 --shuffle --group=2 --axis=1 2x4",
    "--pool --alg=avg_np --dir=BWD_D ic2ih5oh3kh3sh2ph1 --lrn --alg=WITHIN ic4ih5ls3alpha0.1beta0.75k1",
    "--resampling --alg=linear ic2ih3oh5 --softmax --axis=1 2x3 --reduction --alg=norm_lp_sum --p=2 --eps=1 2x3:2x1",
    "--bnorm --flags=CHR ic2ih3eps0.1 --gnorm --flags=GC g2ic4iw3 --lnorm --flags=CH --stat_tag=ab 2x3x4",
    "--rnn --alg=VANILLA_LSTM --prop=BWD_DW --direction=concat --cfg=f32 --with-projection=true l1t2mb2sic4dic4",
]


def fuzz(examples, *strategies, **named):
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return lambda test: settings(max_examples=examples * TIMES, derandomize=TIMES == 1, **options)(
        given(*strategies, **named)(test)
    )


@st.composite
def mutants(draw, samples):
    """A sample in which a few numbers are odd ones, or words are lost, repeated or replaced."""
    pattern = r"[0-9]+|[A-Za-z_]+|\s+|."
    pieces = re.findall(pattern, draw(st.sampled_from(samples)))
    words = st.sampled_from(sorted(set(re.findall(pattern, " ".join(samples)))))
    rng = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        numbers = [at for at, piece in enumerate(pieces) if piece.isdigit()]
        if numbers and rng.random() < 0.5:
            pieces[rng.choice(numbers)] = rng.choice(NUMBERS)
        else:
            at = rng.randrange(len(pieces))
            pieces[at] = draw(words | words | st.text(max_size=3) | st.just(pieces[at] * 2))
    return "".join(pieces)


def parses_back(text):
    with contextlib.suppress(dnnc.Error):
        module, text = dnnc.parse(text), None
    if text is None:
        assert str(dnnc.parse(str(module))) == str(module)


@fuzz(60, mutants([PROGRAM, *(path.read_text() for path in sorted(ROOT.glob("examples/*.dnn")))]))
def test_programs(text):
    parses_back(text)


FORMULAS = st.recursive(
    st.sampled_from(["B", "B", "0", "1", "2", "9" * 19]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*/%"), inner),
    max_leaves=5,
)
SIZES = st.sampled_from(["0", "1", "1", "2", "2", "3", "4", "B"])


def values(annotation):
    """Text that such a parameter takes, so that the op itself gets to see it."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return st.sampled_from(inner)
    if origin is typing.get_origin(typing.Sequence):
        return st.lists(values(inner[0]), max_size=4).map(lambda items: f"[{', '.join(items)}]")
    if origin and len(inner) > 1 and not isinstance(inner[0], list):
        return st.one_of(values(option) for option in inner if option is not type(None))
    integers = st.sampled_from(["0", "1", "1", "2", "3", "-1", "-7", "9" * 19])
    simple = {Node: st.sampled_from(["%a", "%a", "%b", "%b", "%c", "2"]), int: integers, Expr: FORMULAS}
    return (simple | {bool: st.sampled_from(["true", "false"])}).get(annotation, st.sampled_from(NUMBERS[:-2]))


@st.composite
def calls(draw):
    op = PRIMITIVES[draw(st.sampled_from(sorted(PRIMITIVES)))]
    wanted = (p for p in op.signature.parameters.values() if p.default is p.empty or draw(st.booleans()))
    arguments = ", ".join(f"{p.name} = {draw(values(p.annotation))}" for p in wanted)
    dtypes = st.just("f32") | st.sampled_from(sorted(DTYPES))
    types = (f"%{name}: {draw(dtypes)}[{', '.join(draw(st.lists(SIZES, max_size=5)))}]" for name in "abc")
    return program(", ".join(["%n: f32[B]", *types]), f"%y = {op.name}({arguments})")


@fuzz(150, calls())
def test_any_op_with_any_arguments(text):
    parses_back(text)


@fuzz(100, st.from_regex(r"[a-dA-DnNcChwx]{0,5}([0-9]{1,7}[a-dA-D]){0,3}", fullmatch=True) | st.text(max_size=5))
def test_layouts(tag):
    with contextlib.suppress(dnnc.Error):
        layout = parse_layout(tag)
        assert sorted(layout.order) == list(range(len(layout.order)))
        dnnc.parse(program(f"%x: f32[{'3, ' * len(layout.order)}]{{{tag}}}", "%y = abs(%x)"))


def modules(reading):
    for problem in reading.problems:
        with contextlib.suppress(dnnc.Error):
            yield benchdnn.translate(problem).module()


def test_the_samples_are_valid():
    for reading in (*map(benchdnn.read_line, [*PROBLEMS, BATCH]), benchdnn.read_log(LOG, "log")):
        assert [benchdnn.translate(problem).module() for problem in reading.problems]
        assert not reading.unread


@pytest.mark.filterwarnings("ignore::FutureWarning")
@fuzz(200, text=mutants([*PROBLEMS, BATCH]))
def test_batches(text, tmp_path):
    with contextlib.suppress(dnnc.Error):
        assert all(modules(benchdnn.read_batch(text, tmp_path / "batch")))


@fuzz(150, mutants(LOG.splitlines()[2:]))
def test_logs(text):
    assert all(modules(benchdnn.read_log(text, "log")))


@fuzz(60, text=mutants([EXPORT]))
def test_exports(text, tmp_path):
    (path := tmp_path / "in.json").write_text(text)
    try:
        winners = read_winners(path)
    except dnnc.Error:
        return
    store.clear()
    store.add(winners)
    path.write_text(to_json(store.winners()))
    assert sorted(read_winners(path), key=lambda x: x.key) == sorted(winners, key=lambda x: x.key)


COMMANDS = [
    "compile m.dnn --dim B=2,3 --func @f --target sm_80 --emit fused --json",
    "compile --driver softmax --axis=0 2x3 --emit core -o out",
    "cache export out",
    "cache list out --json",
]


@fuzz(40, line=mutants(COMMANDS))
def test_options(line, command):
    # An argument cannot hold a NUL, and without a slash a file stays in this folder.
    status, _, err = command(re.sub("[\0/]", "", line).split(" "))
    assert (status, bool(err)) in [(0, False), (0, True), (2, True)]
    assert Path("m.dnn").read_text().startswith("func")
