import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

APPLICATION = """
import torch, torch.nn.functional as F
from torch import nn

x = torch.randn(2, 4, 5, 5, requires_grad=True)
for step in range(2):
    F.gelu(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)(x)).sum().backward()
    print("step", step, flush=True)
F.max_pool2d(nn.BatchNorm2d(4)(x.to_mkldnn()), 3, 2, 1).to_dense().sum().backward()
nn.LSTM(3, 4)(torch.randn(2, 2, 3))[0].sum().backward()
"""


def passed(out):
    return [all(result["passed"] for result in record["results"]) for record in json.loads(out)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_a_log_that_onednn_wrote_replays(command):
    with open("app.log", "w") as log:
        subprocess.run(
            [sys.executable, "-c", APPLICATION], stdout=log, env=os.environ | {"ONEDNN_VERBOSE": "1"}, check=True
        )
    status, out, err = command("run app.log --check --json")
    records = json.loads(out)
    assert (status, err, all(passed(out))) == (0, "", True)
    assert sum(record["calls"] for record in records) == Path("app.log").read_text().count(",primitive,exec,")
    made = {(record["function"], result["name"]): result["shape"] for record in records for result in record["results"]}
    expected = {
        ("conv", "dst"): [2, 6, 3, 3],
        ("conv", "diff_src"): [2, 4, 5, 5],
        ("conv", "diff_wei"): [2, 3, 2, 3, 3],
    }
    expected |= {("eltwise", "diff_src"): [2, 6, 3, 3], ("bnorm", "diff_scale"): [4], ("pool", "dst"): [2, 4, 3, 3]}
    assert (expected | {("rnn", "diff_wei_iter"): [1, 1, 4, 4, 4]}).items() <= made.items()
    assert command("compile app.log --driver pool --emit ir")[1].count("func @") == 2


@pytest.mark.parametrize(
    "line",
    [
        "--softmax --sdt=f32,f16 --inplace=false 3x5 --check --json",
        "--check --json --driver softmax 3x5 --axis=0 4x5",
        "--check --json --softmax --batch=shapes",
        "shapes --driver softmax --check --json",
    ],
)
def test_ways_to_state_problems(command, line):
    Path("shapes").write_text("--inplace=true 3x5 4x5")
    status, out, _ = command(f"run {line}")
    assert (status, passed(out)) == (0, [True, True])


def test_a_line_in_quotes(command):
    status, out, _ = command(["compile", "--matmul --dt=f16 --strides=::9x1 16x16:16x8", "--emit", "ptx"])
    assert (status, ".entry matmul" in out) == (0, True)


def test_inputs_have_onednns_names(command):
    np.savez("in.npz", src=[[1, 2]], old_dst=[[10, 20]])
    assert command("run --reorder --strides=9x2:5x1 --attr-post-ops=sum:2 1x2 --inputs in.npz -o out.npz")[0] == 0
    assert np.load("out.npz")["dst"].tolist() == [[21, 42]]


def test_the_rest_runs_when_some_are_refused_or_invalid(command):
    Path("batch").write_text("--mode=P\n--pool --alg=max,avg_np,median\nic1iw4ow4kw2pw2")
    status, out, err = command("run batch --check --json")
    assert (status, passed(out)) == (2, [True])
    for text in ("note: --mode", "skipping 1 invalid", "batch:3:1: dnnc cannot honour --alg=median", "1 of 2 problems"):
        assert text in err


def test_a_log_that_was_cut_short(command):
    line = "onednn_verbose,v1,primitive,exec,cpu,eltwise,jit,forward_inference,data:f32::blocked:a::f0,,alg:abs,7,0.1"
    Path("log").write_text(f"{line}\n{line[:70]}")
    status, out, err = command("run log --check --json")
    assert (status, passed(out), "log:2:1: this line is cut short" in err) == (2, [True], True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run shapes", "--driver conv"),
        ("run shapes --driver sofmax", "did you mean 'softmax'"),
        ("run shapes --driver softmax --func f", "--func"),
        ("run m.dnn --driver softmax --dim B=1", "--driver is for"),
        ("run m.dnn --chek", "no such option: --chek"),
        ("run --chek m.dnn", "unknown option '--chek'"),
        ("run --softmax", "has no problem"),
        ("run --softmax --batch=missing", "cannot read missing"),
        ("run --rnn t2sic3dhc4", "sic must equal dic"),
        ("compile --softmax --batch=shapes -o shapes", "overwrite"),
    ],
)
def test_bad_input_exits_2(command, line, message):
    Path("shapes").write_text("3x5")
    status, out, err = command(line)
    assert (status, out, message in err) == (2, "", True), err
