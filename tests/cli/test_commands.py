import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, program

import dnnc
from dnnc.cli import run


def test_run_and_check(command):
    status, out, _ = command("run m.dnn --dim B=1,5 --check --json")
    assert status == 0
    assert [(r["results"][0]["shape"], r["results"][0]["passed"]) for r in json.loads(out)] == [
        ([1, 8], True),
        ([5, 8], True),
    ]


def test_a_failed_check_exits_1(command, monkeypatch):
    monkeypatch.setattr(run, "errors_against_float64", lambda *_: [3.0])
    status, out, _ = command("run m.dnn --dim B=2 --check")
    assert (status, "FAILED" in out) == (1, True)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_inputs_and_output(command, suffix):
    np.savez("in.npz", x=np.zeros((3, 8)), n=2)
    safetensors.torch.save_file(
        {"x": torch.zeros(3, 8).bfloat16(), "n": torch.tensor(2, dtype=torch.int8)}, "in.safetensors"
    )
    assert command(f"run m.dnn --inputs in.{suffix} --output out.{suffix}")[0] == 0
    saved = np.load("out.npz") if suffix == "npz" else safetensors.torch.load_file("out.safetensors")
    assert saved["y"].tolist() == [[0.25] * 8] * 3


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("core", "monoid = softmax"),
        ("fused", "over [B] over [8]"),
        ("triton", "@triton.jit"),
        ("ttir", "tt.func"),
        ("ttgir", "#ttg.blocked"),
        ("ptx", ".target sm_80"),
    ],
)
def test_compile(command, stage, expected):
    status, out, _ = command(f"compile m.dnn --emit {stage} --target sm_80")
    assert (status, expected in out) == (0, True)


def test_compile_saves_text_that_parses(command):
    assert command(f"compile {ROOT}/examples/tanh_scan.dnn --emit ir -o again.dnn")[:2] == (0, "")
    assert dnnc.load("again.dnn") == dnnc.load(ROOT / "examples/tanh_scan.dnn")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.dnn", "cannot read missing.dnn"),
        ("run m.dnn", "--dim B=32"),
        ("run m.dnn --dim B", "NAME=SIZE"),
        ("run m.dnn --dim BB=2", "did you mean 'B'"),
        ("run m.dnn --dim B=99999999999999", "at most 2^40"),
        ("run m.dnn --func g", "unknown function 'g'"),
        ("run m.dnn --dim B=2 --output y.txt", ".npz or a .safetensors"),
        ("run m.dnn --dim B=2 --output nowhere/y.npz", "cannot write"),
        ("run m.dnn --dim B=1,2 --output y.npz", "one run"),
        ("run m.dnn --inputs junk.npz", "cannot read junk.npz"),
        ("run m.dnn --inputs junk.safetensors", "cannot read junk.safetensors"),
        ("run m.dnn --inputs partial.npz", "lacks a parameter"),
        ("run m.dnn --inputs large.npz", "values that s8 cannot"),
        ("run junk.npz", "not UTF-8"),
        ("compile m.dnn --target sm_1", "sm_80"),
        ("compile m.dnn -o m.dnn", "overwrite"),
        ("compile m.dnn --emit svg --dim B=1,2", "one graph"),
        ("bench m.dnn --dim B=2 --plot chart.txt", ".png, a .svg or a .pdf"),
        ("compile m.dnn --emit nothing", "nothing"),
    ],
)
def test_bad_input_exits_2(command, tmp_path, line, message):
    for name in ("junk.npz", "junk.safetensors"):
        (tmp_path / name).write_bytes(b"\xff" * 20)
    np.savez("partial.npz", x=np.zeros((3, 8)))
    np.savez("large.npz", x=np.zeros((3, 8)), n=300)
    status, out, err = command(line)
    assert (status, out, message in err) == (2, "", True), err


@pytest.mark.parametrize("name", ["bench", "tune"])
def test_timing_needs_a_gpu(command, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command(f"{name} m.dnn --dim B=2") == (2, "", f"error: dnnc {name} needs a GPU, and there is none\n")


def test_a_mistake_is_printed_without_a_traceback(tmp_path):
    (tmp_path / "m.dnn").write_text(program("%x: f32[2]", "%y = rleu(%x)"))
    done = subprocess.run([sys.executable, "-m", "dnnc", "run", "m.dnn"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "error: m.dnn:2:8: unknown op 'rleu'; did you mean 'relu'?\n    %y = rleu(%x)\n         ^\n"


@pytest.mark.gpu
def test_tune_then_bench(command):
    assert command("tune m.dnn --dim B=100000 --check")[0] == 1
    status, out, _ = command("tune m.dnn --dim B=100000 --budget 2 --json")
    assert (status, len(json.loads(out))) == (0, 1)
    assert command("tune m.dnn --dim B=100000 --check")[0] == 0
    status, out, _ = command("bench m.dnn --dim B=100000 --json")
    assert (status, json.loads(out)[0]["bytes"]) == (0, 3200001)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.dnn")), ids=lambda path: path.name)
def test_examples(command, path):
    sizes = {"S": 19, "C": 32, "M": 16, "V": 200}
    for name, function in dnnc.load(path).items():
        dims = " ".join(f"--dim {dim}={sizes.get(dim, 1)}" for dim in function.dim_names)
        assert command(f"run {path} --func {name} {dims} --check")[0] == 0


def test_weights_are_not_overwritten(command):
    safetensors.torch.save_file({"n": torch.tensor(2, dtype=torch.int8)}, "m.safetensors")
    assert command("run m.dnn --dim B=2 -o m.safetensors")[0] == 2
    assert list(safetensors.torch.load_file("m.safetensors")) == ["n"]
