import sys

import pytest
from support import program

from dnnc.cli import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `dnnc ...` in a folder that holds m.dnn, and gives its exit status, stdout and stderr."""
    (tmp_path / "m.dnn").write_text(program("%x: bf16[B, 8]{ba}, %n: s8[]", "%y = softmax(%x, axis = 1) |> mul(%n)"))
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["dnnc", *(line.split() if isinstance(line, str) else line)])
        with pytest.raises(SystemExit) as caught:
            main.main()
        return caught.value.code, *capsys.readouterr()

    return call
