import re
import runpy

import pytest
from support import ROOT

import dnnc

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [
    pytest.param(language, text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(re.findall(r"```(python|dnn)\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize(("language", "text"), SNIPPETS)
def test_snippets_run(language, text, monkeypatch):
    monkeypatch.chdir(ROOT)
    if language == "dnn":
        assert dnnc.parse(text)
    else:
        exec(text, {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_python_examples_check_themselves(path, capsys):
    runpy.run_path(path, run_name="__main__")
    assert capsys.readouterr().out


def test_the_op_reference_is_current(capsys):
    runpy.run_path(ROOT / "docs/write_ops.py")
    assert capsys.readouterr().out == (ROOT / "docs/ops.md").read_text(), "run `make docs`"
