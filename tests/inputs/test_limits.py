"""Inputs that are too large, or are small and expand. Each is refused within seconds and a gigabyte."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontends.onnx_support import assert_like_onnxruntime, model, normal, saved
from inputs.processes import capped
from support import ROOT, check, compiled, kernels_for, program

import dnnc
from dnnc.cli import sources
from dnnc.cli.tensor_files import read_tensors
from dnnc.frontends.onnx import models
from dnnc.ir import limits

NAMES = "ABCDEFGHIJKL"
WIDE = f"%x: f32[{', '.join(NAMES)}]"
HUNDRED = ",".join(map(str, range(1, 101)))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(body, parameters="%x: f32[B, 8]"):
    return dnnc.parse(program(parameters, body))


def read(*arguments, dims=()):
    with sources.problems(arguments, None, dims, None) as found:
        return found


def file(name, text="", size=0):
    Path(name).write_text(text)
    os.truncate(name, size or len(text))
    return name


def link(name, target):
    os.symlink(target, name)
    return name


def cells(depth, calls):
    text = "func @c0(%h: f32[2, 8]) { %y0 = abs(%h) return %y0 }"
    for n in range(1, depth + 1):
        scans = (f"%all{k}, %y{k} = scan(@c{n - 1}, state = [%h], steps = 2)" for k in range(calls))
        text += f"func @c{n}(%h: f32[2, 8]) {{ {' '.join(scans)} return %y0 }}"
    return dnnc.parse(text)


def batches(depth, includes, last):
    for n in range(depth):
        file(f"b{n}", f"--batch=b{n + 1} " * includes)
    file(f"b{depth}", last)
    return read("--eltwise", "--batch=b0")


def load(text, opset=21, **weights):
    return dnnc.load(saved(Path(), model(text, opset, **weights)))


def loops(depth, trips):
    body = "y0 = Neg(x0)"
    for n in range(depth):
        graph = f"g (int64 i{n}, bool c{n}, float[2] x{n}) => (c{n}, y{n}) {{ {body} }}"
        body = f"y{n + 1} = Loop(trips, , x{n + 1}) <body = {graph}>"
    return load(f"(float[2] x{depth}) => (y{depth}) {{ {body} }}", trips=trips)


def functions(depth, body):
    opsets = 'opset_import: ["": 21, "local": 1]'
    text = f"<ir_version: 10, {opsets}> g (float[2] x) => (y) {{y = local.f0(x)}}"
    for n in range(depth + 1):
        nodes = body.format(f"local.f{n + 1}" if n < depth else "Neg")
        text += f'<domain: "local", {opsets}> f{n} (x) => (y) {{ {nodes} }}'
    return dnnc.load(saved(Path(), onnx.parser.parse_model(text)))


def shape_chain(node, length):
    nodes = " ".join(f"s{n + 1} = {node.format(f's{n}')}" for n in range(length))
    return model(f"(float[N] x) => (y) {{s0 = Shape(x) {nodes} y = Reshape(x, s{length})}}", zero=[0])


def sparse(size):
    proto, parts = model("(float[1] x) => (y) {y = Add(x, w)}"), (np.ones(1, "f"), np.zeros(1, "i8"))
    values, places = (onnx.numpy_helper.from_array(x, "w") for x in parts)
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [size]))
    return dnnc.load(saved(Path(), proto))


ONES = "c = ConstantOfShape<value = int64[1] {1}>(n)"
BODY = "body = g (float[2] a, float[2] b) => (c) {c = Add(a, b)}"
TOO_MUCH = {
    "a large program": (limits.TEXT_BYTES, lambda: dnnc.load(file("m.dnn", size=1 << 34))),
    "a large string": (limits.TEXT_BYTES, lambda: parse(" " * (17 << 20))),
    "a program without end": (limits.TEXT_BYTES, lambda: dnnc.load(link("m.dnn", "/dev/zero"))),
    "a batch that is included often": (limits.TEXT_BYTES, lambda: batches(1, 100, "#" * (1 << 20))),
    "a large log": (limits.LOG_BYTES, lambda: read(file("app.log", size=1 << 34))),
    "a large model": (limits.MODEL_BYTES, lambda: dnnc.load(file("m.onnx", size=1 << 34))),
    "a sparse tensor": (limits.MODEL_BYTES, lambda: sparse(10**11)),
    "many ops": (limits.OPS, lambda: parse("%y = abs(%x)" + " |> abs()" * 200_000)),
    "cells that double": (limits.OPS, lambda: cells(30, 2)),
    "functions that double": (limits.OPS, lambda: functions(30, "a = {0}(x) y = {0}(a)")),
    "loops in loops": (limits.OPS, lambda: loops(3, 1000)),
    "deep cells": (limits.NESTING, lambda: cells(200, 1)),
    "deep functions": (limits.NESTING, lambda: functions(2000, "y = {0}(x)")),
    "deep batches": (limits.NESTING, lambda: batches(40, 1, "2x3")),
    "deep dividends": (limits.NESTING, lambda: parse(f"%y = add(%x, (B{' * 3 / 2' * 40}))")),
    "deep divisors": (limits.NESTING, lambda: parse(f"%y = add(%x, ({'A / (B + ' * 999}C{')' * 999}))", WIDE)),
    "a long loop": (limits.UNROLLED, lambda: loops(1, 10**18)),
    "many layers": (
        limits.UNROLLED,
        lambda: parse("%y = rnn(%x, %w, %w)", "%x: f32[2, 2, 4], %w: f32[1000000, 1, 4, 1, 4]"),
    ),
    "an old Scan's batch": (
        limits.UNROLLED,
        lambda: load(
            f"(float[9999999, 2] h, float[9999999, 3, 2] x) => (y) {{y = Scan<num_scan_inputs = 1, {BODY}>(, h, x)}}", 8
        ),
    ),
    "a power of a sum": (
        limits.FORMULA_NAMES,
        lambda: parse(f"%y = add(%x, ({'*'.join(['(' + '+'.join(NAMES) + ')'] * 20)}))", WIDE),
    ),
    "a shape that is squared": (limits.FORMULA_DEGREE, lambda: models.convert(shape_chain("Mul({0}, {0})", 40))),
    "a shape of sums": (
        limits.FORMULA_TERMS,
        lambda: parse(
            f"%b = broadcast(1, shape = [{('(' + '+'.join(NAMES) + '),') * 12}]) %y = reshape(%b, [-1])", WIDE
        ),
    ),
    "a large shape": (
        limits.FOLDED_ELEMENTS,
        lambda: load(f"(float[N] x) => (y) {{{ONES} y = Expand(x, c)}}", n=[10**5]),
    ),
    "a shape from a large sum": (
        limits.FOLDING_STEPS,
        lambda: load(f"(float[N] x) => (y) {{{ONES} s = ReduceSum(c) y = Expand(x, s)}}", n=[10**10]),
    ),
    "many dims": (limits.RANK, lambda: load(f"(float[{'1, ' * 12}1] x) => (y) {{y = Neg(x)}}")),
    "a large constant": (limits.ELEMENTS, lambda: load(f"(float[1] x) => (y) {{{ONES} y = Neg(c)}}", n=[1 << 30] * 2)),
    "a large problem": (limits.ELEMENTS, lambda: read("--eltwise", "--alg=abs", "9999999x9999999")),
    "many blocks": (limits.BLOCKS, lambda: parse(f"%y = abs(%x) : {{Ab{'2a' * 3000}}}")),
    "lists of options": (
        limits.PROBLEMS,
        lambda: read("--eltwise", "--match=none", *(f"--{x}={HUNDRED}" for x in ("alpha", "beta", "mb", "dt")), "2x3"),
    ),
    "lists of sizes": (
        limits.PROBLEMS,
        lambda: read(file("m.dnn", program(WIDE, "%y = abs(%x)")), dims=[f"{name}={HUNDRED}" for name in NAMES]),
    ),
    "batches that double": (limits.INCLUDES, lambda: batches(30, 2, "--dt=f32")),
}


@pytest.mark.parametrize(("limit", "work"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_past_a_limit(limit, work):
    error = capped(work)
    assert isinstance(error, dnnc.Error)
    assert str(limit) in str(error)


def claiming_terabytes():
    with zipfile.ZipFile("x.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    return read_tensors(Path("x.npz"))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (claiming_terabytes, "cannot read x.npz"),
        (lambda: parse(f"%y = add(%x, (B{' * 999999' * 2000}))"), "fit in 64 bits"),
        (lambda: functions(3, "a = {0}(x) y = local.f0(a)"), "may not recur"),
        (lambda: read("--conv", "a" * 10**6), "expected sizes by name"),
        (lambda: read("--conv", "mb" + "1e" * 1000 + "!"), "expected sizes by name"),
        (lambda: read("--eltwise", "--match=a{99999999999999999999}", "2"), "not a regular expression"),
        (lambda: read("--eltwise", f"--match={'(' * 999}{')' * 999}", "2"), "not a regular expression"),
    ],
)
def test_other_refusals_are_quick_and_short(work, message):
    error = capped(work)
    assert isinstance(error, dnnc.Error)
    assert (message in str(error), len(str(error)) < 2500) == (True, True)


def test_a_loop_that_could_end_early_counts_its_ops_as_it_goes(monkeypatch):
    monkeypatch.setattr(limits, "OPS", limits.OPS._replace(most=100))
    body = "g (int64 i, bool c, float[2] a) => (c, b) {b = Neg(a)}"
    with pytest.raises(dnnc.Error, match="at most 100 ops"):
        load(f"(float[2] x) => (y) {{y = Loop(, going, x) <body = {body}>}}", going=True)


@pytest.mark.parametrize(
    "formula",
    ["(" * 3000 + "B" + ")" * 3000, "B + " * 3000 + "1", "(" * 31 + "B" + " * 3 + 1) / 2" * 31],
    ids=["brackets", "terms", "divisions"],
)
def test_long_formulas_within_the_limits(formula):
    assert capped(lambda: len(kernels_for(compiled("%x: f32[B]", f"%y = add(%x, ({formula}))"), 90, B=3))) == 1


def test_a_long_chain_of_ops():
    check(compiled("%x: f32[4]", "%y = abs(%x)" + " |> mul(-1) |> add(1)" * 600))


def test_a_long_chain_of_arithmetic_on_shapes():
    assert_like_onnxruntime(saved(Path(), shape_chain("Add({0}, zero)", 1000)), normal(3))


def test_many_tied_dims_take_two_passes(monkeypatch):
    made, builder = [], models.Builder
    monkeypatch.setattr(models, "Builder", lambda *arguments: made.append(arguments) or builder(*arguments))
    inputs = ", ".join(f"float[?, ?] a{n}" for n in range(20))
    nodes = " ".join(f"x{n + 1} = Add(x{n}, a{n})" for n in range(20))
    function = load(f"(float[N, 3] x0, {inputs}) => (x20) {{{nodes}}}").entry
    assert ({parameter.type.dims for parameter in function.parameters}, len(made)) == ({("N", 3)}, 2)


def test_the_docs_state_each_limit():
    table = (ROOT / "docs/language.md").read_text().partition("## Limits")[2]
    stated = [line.split("|")[2].strip() for line in table.splitlines() if line.startswith("|")][2:]
    assert stated == [x.spelled or f"{x.most:,}" for x in vars(limits).values() if isinstance(x, limits.Limit)]
