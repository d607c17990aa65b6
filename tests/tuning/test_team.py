"""The commands in processes of their own, on one store."""

import json
import signal
import sqlite3
import subprocess
import sys
import time

import pytest
import torch
from support import program

import dnnc
from dnnc.tuning import search, store
from dnnc.tuning.winners import read_winners, to_json

SIZES = [4 << n for n in range(0, 12, 2)]


@pytest.mark.gpu
def test_eight_tuners_of_which_one_is_killed_and_then_an_export(tmp_path, monkeypatch):
    def start(number):
        (file := tmp_path / f"{number}.dnn").write_text(texts[number])
        sizes = ",".join(map(str, SIZES[: 2 if number else None]))
        command = [sys.executable, "-m", "dnnc", "tune", file, "--dim", f"B={sizes}", "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    texts = [program("%x: f32[B, 64]", f"%y = add(%x, {n})").replace("@f", f"@f{n}") for n in range(8)]
    victim, *others = map(start, range(8))
    while victim.poll() is None and "f0" not in [winner.name for winner in store.winners()]:
        time.sleep(0.01)
    victim.kill()
    reports = [json.loads(process.communicate()[0]) for process in others]
    victim.communicate(timeout=60)  # which ends only when its workers have
    assert [process.returncode for process in (victim, *others)] == [-signal.SIGKILL] + [0] * 7
    with sqlite3.connect(store.store_path()) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    names = [winner.name for winner in store.winners()]
    assert (0 < names.count("f0") < len(SIZES), len(names) - names.count("f0")) == (True, 14)

    (export := tmp_path / "team.json").write_text(to_json(store.winners()))
    monkeypatch.setenv("DNNC_CACHE_DIR", str(tmp_path / "empty"))
    store.add(read_winners(export))
    monkeypatch.setattr(search, "search", lambda *_: pytest.fail("a kernel was timed"))
    with dnnc.tune():
        for text, report in zip(texts[1:], reports, strict=True):
            for record in report:
                (function := dnnc.compile(dnnc.parse(text)))(torch.ones(record["dims"]["B"], 64, device="cuda"))
                assert str(function.kernels[0].config) == record["config"]
