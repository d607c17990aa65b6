"""A full, read-only or damaged cache, a missing C compiler, and a GPU out of memory."""

import errno
import os
import sqlite3
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from inputs.processes import on_a_full_disk, start
from inputs.samples import EXPORT
from support import ROOT, check, compiled, kernels_for
from tuning.test_store import numbered, region

import dnnc
from dnnc.cli import cache
from dnnc.lowering.schedules import ranked_configs
from dnnc.runtime import compiler, launch
from dnnc.tuning import store


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """One that is not in the kernel cache, which is the folder `kernels`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    return kernels_for(compiled("%x: f32[4]", "%y = abs(%x)"), 90)[0]


@pytest.fixture
def compiles(kernel, monkeypatch):
    """Counts them, and gives what a real one gave."""
    counted, assembly = [], kernel.compile()
    monkeypatch.setattr(compiler, "_compile", lambda _: counted.append(assembly.asm["cubin"]) or assembly)
    return counted


def entries():
    return [path for path in Path("kernels").rglob("*") if path.is_file()]


def test_eight_cold_processes_share_the_kernel_cache(kernel, monkeypatch):
    expected = kernel.compile().asm["cubin"]
    assert [wait().cubin for wait in [start(partial(compiler.binary, kernel)) for _ in range(8)]] == [expected] * 8
    monkeypatch.delattr(compiler, "_compile")
    assert (compiler.binary(kernel).cubin, len(entries())) == (expected, 1)


def test_a_damaged_binary_is_built_again(kernel, compiles):
    right = compiler.binary(kernel)
    whole = (entry := entries()[0]).read_bytes()
    damaged = [b"", whole[:3], whole[:8], whole[:-1], bytes(len(whole)), whole[:5] + b"\xff" + whole[6:], whole + b"\0"]
    for count, data in enumerate(damaged, 2):
        entry.write_bytes(data)
        assert (compiler.binary(kernel), compiler.binary(kernel), len(compiles)) == (right, right, count)


def refuse_folders(*_, **__):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@pytest.mark.parametrize("fault", ["read-only", "a file"])
def test_a_kernel_cache_that_cannot_be_made(kernel, compiles, fault, monkeypatch):
    monkeypatch.setattr(os, "mkdir", refuse_folders) if fault == "read-only" else Path("kernels").touch()
    with pytest.warns(UserWarning, match="cannot write to the kernel cache.*TRITON_CACHE_DIR"):
        assert [compiler.binary(kernel).cubin] == compiles


def test_a_read_only_kernel_cache_is_read(kernel, compiles, monkeypatch):
    first = compiler.binary(kernel)
    monkeypatch.setattr(os, "mkdir", refuse_folders)
    assert (compiler.binary(kernel), len(compiles)) == (first, 1)


def test_a_full_kernel_cache(kernel, compiles):
    def work():
        with warnings.catch_warnings(record=True) as caught:
            return compiler.binary(kernel), "cannot write to the kernel cache" in str(caught[0].message)

    assert on_a_full_disk(work, room=100) == (compiler.binary(kernel), True)
    assert len(compiles) == 1


def test_no_room_for_the_assembler(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    error = on_a_full_disk(partial(compiler.binary, kernel))
    assert (type(error), "needs room in TMPDIR" in str(error)) == (dnnc.Error, True)


def test_a_full_store_keeps_what_it_had():
    store.add(old := numbered("a", 10))
    error = on_a_full_disk(partial(store.add, numbered("b", 1000)), room=2 * store.store_path().stat().st_size)
    assert (type(error), "DNNC_CACHE_DIR" in str(error), "delete" in str(error)) == (dnnc.Error, True, False)
    assert store.winners() == old


def test_a_read_only_store_is_read(monkeypatch):
    store.save(region(), config := ranked_configs(region())[3], 1.0)
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, **_: connect(f"{path.as_uri()}?mode=ro", uri=True))
    assert store.find(region()) == config
    with pytest.raises(dnnc.Error, match=r"readonly database; set DNNC_CACHE_DIR to another folder$"):
        store.save(region(), config, 2.0)


@pytest.mark.parametrize(
    "damage",
    [
        *(f"UPDATE winners SET config = {x}" for x in ("'{'", "'7'", "x'ff'", "CAST(x'ff' AS TEXT)")),
        "UPDATE winners SET microseconds = 'soon'",
        "UPDATE winners SET name = x'00'",
        "DROP TABLE winners",
        None,
    ],
)
def test_a_damaged_store_stops_no_call(command, damage):
    store.save(wanted := region(), ranked_configs(wanted)[3], 1.0)
    with sqlite3.connect(path := store.store_path()) as database:
        database.execute(damage) if damage else os.truncate(path, 5000)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="goes on without stored winners"):
        assert store.find(wanted) is None
    status, _, err = command("cache list")
    assert (status, "cannot use the tuning store" in err, path.read_bytes()) == (2, True, before)


def test_an_export_to_a_full_disk_leaves_the_old_one(tmp_path):
    store.add(numbered("a", 100))
    (file := tmp_path / "team.json").write_text(EXPORT)
    assert "cannot write" in str(on_a_full_disk(partial(cache.export, file), room=1000))
    assert (file.read_text(), sorted(os.listdir(tmp_path))) == (EXPORT, ["cache", "team.json"])


def test_a_file_that_is_saved_again_keeps_its_links_and_its_mode(command):
    Path("old").touch(0o600)
    Path("link").symlink_to("old")
    command("compile m.dnn --emit ir -o link")
    assert (Path("old").read_text()[:4], Path("old").stat().st_mode & 0o777) == ("func", 0o600)


def test_no_c_compiler_is_needed(tmp_path):
    script = "from support import *; f = compiled('%x: f32[4]', '%y = exp(%x)'); check(f); f.kernels[0].compile()"
    bare = {"PATH": "", "CC": "missing", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | bare, check=True)


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_call_that_ran_out_of_memory_can_be_made_again(command, monkeypatch):
    function = compiled("%x: f32[B, 4]", "%m = softmax(%x, axis = 0)  %y = softmax(%m, axis = 1)")
    for step in ((launch, "launchers"), (launch.Allocation, "__call__")):
        with monkeypatch.context() as patch:
            patch.setattr(*step, out_of_memory)
            with pytest.raises(torch.OutOfMemoryError):
                check(function, B=3)
            assert command("run m.dnn --dim B=2")[::2] == (2, "error: CUDA out of memory\n")
    check(function, B=3)
