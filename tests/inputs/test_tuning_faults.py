"""The tuner with its real search, checks and store. Without a GPU, kernels are interpreted and take equal times."""

import multiprocessing
import os
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from inputs.test_faults import out_of_memory
from support import DEVICE, check, compiled, program, tensor

import dnnc
from dnnc.cli import tune
from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.runtime.stages import lower
from dnnc.tuning import bench, search, session, store


@pytest.fixture(autouse=True)
def _tuning_anywhere(monkeypatch):
    monkeypatch.setattr(session.Tuner, "limits", replace(search.Limits(), candidates=1, seconds=100))
    if DEVICE.type == "cuda":
        return
    timer, winner = SimpleNamespace(microseconds=lambda *_, **__: 1, copy_bandwidth=lambda: 1), session.Untuned.winner
    monkeypatch.setattr(session.Untuned, "winner", lambda *given: winner(*given[:3], torch.device("cuda")))
    monkeypatch.setattr(session, "Bench", lambda region, sizes, _: bench.Bench(region, sizes, DEVICE))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for module in (session, tune):
        monkeypatch.setattr(module, "require_gpu", lambda _: DEVICE)
    for module in (bench, tune):
        monkeypatch.setattr(module, "Timer", lambda _: timer)


def test_the_first_call_in_place_adds_once():
    old = tensor([1, 1])
    with dnnc.tune() as outcomes:
        dnnc.ops.accumulate(tensor([2, 2]), old, out=old)
    assert (old.tolist(), len(outcomes[0].timings)) == ([3, 3], 2)


@pytest.mark.parametrize("dtype", ["f32", "f16", "f8_e4m3", "s8", "u4", "bool"])
@pytest.mark.parametrize("at", [0, 1])
def test_a_candidate_that_skips_one_write_is_rejected(dtype, at):
    """The rounding on the way lets a few elements be far off, and the candidates before wrote the right ones."""
    graph = expand(compiled("%x: f32[2000]", f"%h = abs(%x) : f16  %y = mul(%h, 0.5) : {dtype}").function, {})
    (stage,) = Executable(graph).plan([torch.empty(2000, device="meta")], (), {}, Target(), session.Untuned()).stages
    trial = bench.Bench(stage.region, {}, DEVICE)
    run, y = trial.runner(lower(stage.region, stage.config)), trial._tensors[trial._written[0]]

    def skipping():
        before = y[at].clone()
        run()
        y[at] = before

    assert [trial.is_right(x) for x in (run, *[run] * at, skipping, run)] == [True] * (1 + at) + [False, True]


@pytest.mark.parametrize("step", ["_scratch", "launching"])
def test_a_search_without_memory_leaves_the_call_untuned(step, monkeypatch):
    monkeypatch.setattr(bench, step, out_of_memory)
    with pytest.warns(UserWarning, match="'f' untuned: the GPU has no memory"), dnnc.tune() as outcomes:
        check(compiled("%x: f32[9]", "%y = exp(%x)"))
    assert (outcomes, store.winners()) == ([], [])


def test_tuning_stops_at_the_first_winner_that_cannot_be_saved(command):
    Path("cache").touch()
    status, _, err = command("tune m.dnn --dim B=2")
    assert (status, "cannot use the tuning store" in err, "DNNC_CACHE_DIR" in err) == (2, True, True)


def test_ctrl_c_keeps_the_earlier_winners_and_leaves_no_worker(command, monkeypatch):
    def interrupted(trial, run):
        if store.winners():
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGINT)  # as a terminal does
        return is_right(trial, run)

    Path("m.dnn").write_text(program("%x: f32[B]", "%y = exp(%x)"))
    is_right, before = bench.Bench.is_right, multiprocessing.active_children()
    with monkeypatch.context() as patch:
        patch.setattr(bench.Bench, "is_right", interrupted)
        status, _, err = command("tune m.dnn --dim B=16,1024")
    assert (status, err.startswith("interrupted: 1 new winner(s) are in"), len(store.winners())) == (130, True, 1)
    assert (multiprocessing.active_children(), type(session.chooser)) == (before, session.Untuned)
    assert "tuned 1 kernel(s); every kernel has a winner" in command("tune m.dnn --dim B=16,1024")[2]
