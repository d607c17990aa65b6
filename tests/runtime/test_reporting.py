import sys

import pytest
from support import DEVICE, check, compiled, randn

from dnnc import verbose
from dnnc.runtime import reporting


def test_a_line_for_each_compile_and_each_launch(monkeypatch, capsys):
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    monkeypatch.setattr(reporting, "_reported", set())
    function = compiled("%x: f32[B, 8]", "%y = softmax(%x, axis = 1)")
    for rows in (3, 3, 4):
        check(function, B=rows)
    (kernel,), (first, *rest) = function.kernels, capsys.readouterr().err.splitlines()
    assert first.startswith(f"dnnc: compile {kernel.name} for {DEVICE}: {kernel.config}; ")
    assert rest == [f"dnnc: launch {kernel.name} on {DEVICE}: 1 block(s) of {kernel.warps} warp(s)"] * 3


@pytest.mark.parametrize("value", ["", "0"])
def test_when_it_is_off_a_warm_call_runs_none_of_its_code(value, monkeypatch, capsys):
    monkeypatch.setenv("DNNC_VERBOSE", value)
    function, x, files = compiled("%x: f32[8]", "%y = abs(%x)"), randn(8), set()
    function(x)
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        function(x)
    finally:
        sys.setprofile(None)
    assert any(file == "<dnnc call>" for file in files)
    assert (files & {verbose.__file__, reporting.__file__}, capsys.readouterr().err) == (set(), "")
