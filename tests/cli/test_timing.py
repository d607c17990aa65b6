"""`bench` and `tune` in the interpreter, with the timer replaced."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
from support import program

import dnnc
from dnnc.cli import bench, tune
from dnnc.runtime.devices import CPU
from dnnc.tuning import bench as tuning_bench
from dnnc.tuning import search, session


class EverFasterTimer:
    def __init__(self, device):
        self.calls = itertools.count(1)

    def microseconds(self, work, runs=21):
        work()
        return 10 / next(self.calls)

    def copy_bandwidth(self):
        return 1000.0


@pytest.fixture(autouse=True)
def _pretend_gpu(monkeypatch):
    for module in (bench, tune, tuning_bench):
        monkeypatch.setattr(module, "Timer", EverFasterTimer)
    for module in (bench, tune, session):
        monkeypatch.setattr(module, "require_gpu", lambda _: CPU)
    winner = session.Untuned.winner
    monkeypatch.setattr(session.Untuned, "winner", lambda *args: winner(*args[:3], torch.device("cuda", 0)))
    monkeypatch.setattr(session, "Bench", lambda region, sizes, _: tuning_bench.Bench(region, sizes, CPU))
    monkeypatch.setattr(session.Tuner, "limits", search.Limits(3, 60))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with dnnc.interpret():
        yield


def test_tune_export_and_import(command, monkeypatch):
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    status, out, err = command("tune m.dnn --dim B=64 --json")
    (found,) = json.loads(out)
    assert (status, found["after"] < found["before"], err.count("dnnc: launch")) == (0, True, 1)
    command("cache export team.json")
    command("cache clear")
    assert command("tune m.dnn --dim B=64 --check")[0] == 1
    command("cache import team.json")
    status, _, err = command("tune m.dnn --dim B=64 --check")
    assert (status, f"winner for @f: {found['config']}\n" in err) == (0, True)


def test_bench(command):
    status, out, _ = command("bench m.dnn --dim B=4 --json")
    assert (status, *(json.loads(out)[0][key] for key in ("bytes", "microseconds", "roofline"))) == (0, 129, 10, 0.0129)


def test_onednns_problems_are_tuned_and_timed(command):
    line = "--reorder --dtag=ba --strides=80x1: --attr-post-ops=sum 4x64"
    assert [command(f"tune {line} {option}")[0] for option in ("--check", "", "--check")] == [1, 0, 0]
    status, out, _ = command(f"bench {line} --json --plot chart.svg")
    assert (status, *(json.loads(out)[0][key] for key in ("problem", "bytes"))) == (0, line, 3 * 4 * 64 * 4)


def test_the_chart_has_each_run_and_keeps_names_as_text(command):
    Path("$^$.dnn").write_text(program("%x: f32[B]", "%y = abs(%x)"))
    assert command("bench m.dnn $^$.dnn --dim B=0,4,64 --plot chart.svg")[0] == 0
    chart = Path("chart.svg").read_text()
    assert [chart.count(text) for text in ("@f in $^$.dnn", "@f in m.dnn", "B=64", "a large copy: 1 GB/s")] == [
        1,
        1,
        2,
        1,
    ]


def test_a_chart_of_nothing(command):
    Path("m.dnn").write_text(program("%x: f32[0]", "%y = abs(%x)"))
    assert command("bench m.dnn --plot chart.png")[0] == 0
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_times_are_printed_even_if_the_chart_cannot_be_saved(command):
    status, out, err = command("bench m.dnn --dim B=4 --plot nowhere/chart.png")
    assert (status, "f B=4" in out, "cannot write" in err) == (2, True, True)


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_tuning_from_python_ends_with_a_table_on_a_terminal(is_a_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_a_terminal)
    with dnnc.tune():
        dnnc.ops.mish(torch.ones(300))
        print("the model's own")
    out, err = capsys.readouterr()
    assert (out, "roofline" in err, "mish" in err) == ("the model's own\n", is_a_terminal, is_a_terminal)


def test_two_directions_are_tuned_together_and_apart():
    layer = dnnc.nn.GRU(8, 8, bidirectional=True).half()
    with dnnc.tune() as outcomes, torch.no_grad():
        layer(torch.ones(2, 2, 8).half())
    assert {"recurrence", "cut"} in [{config.schedule for config in found.timings} for found in outcomes]
