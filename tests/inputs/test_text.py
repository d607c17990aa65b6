"""Names in users' files stay text, wherever they are shown or stored."""

import ast
import json
import os
import pickle
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from frontends.onnx_support import model, saved
from support import program

import dnnc
from dnnc.cli.tensor_files import read_tensors
from dnnc.tuning import store
from dnnc.tuning.winners import Winner, to_json

ODD = "[bold]:smile:[/x]\x1b[31m\x9b\r\x07\u202e'\"\\{0}%s');DROP/**/TABLE/**/winners;--<b>&"
"""Markup for rich, a terminal, Python's strings and formats, SQL and XML. It has no space, so it is a batch's word."""


def shown(result, status=0):
    code, out, err = result
    assert code == status, err
    assert (out + err).replace("\n", "").isprintable()
    return out + err


def write_program():
    name = json.dumps(f"{ODD}\nimport os")
    Path("m.dnn").write_text(f"func @{name}(%x: f32[2]) {{ %{name} = abs(%x) return %{name} }}")
    return "m.dnn"


def write_model():
    proto = model("(float[2, N] x) => (y) {y = Abs(x)}")
    proto.graph.name = proto.graph.node[0].name = proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "N"
    proto.graph.node[0].output[0] = proto.graph.output[0].name = proto.graph.node[0].name = f"{ODD}\nimport os"
    return f"{saved(Path(), proto)} --dim N=2"


def write_batch():
    Path("batch").write_text(f"--eltwise --alg=abs 2_n{ODD.replace(chr(13), '')}")
    return "batch"


@pytest.mark.parametrize("write", [write_program, write_model, write_batch])
def test_names_in_what_the_commands_print(command, write, monkeypatch):
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    source = write()
    before = set(Path().rglob("*"))
    assert "[bold]:smile:[/x]\\x1b[31m" in shown(command(f"run {source} --check"))
    for stage in ("ir", "core", "fused", "svg"):
        assert "<b>" not in shown(command(f"compile {source} --emit {stage}")) or stage == "ir"
    code = ast.parse(command(f"compile {source}")[1])
    assert [x.names[0].name for x in ast.walk(code) if isinstance(x, ast.Import)] == ["triton", "triton.language"]
    assert not any(
        isinstance(x, ast.Constant) and isinstance(x.value, str) and "bold" in x.value for x in ast.walk(code)
    )
    assert set(Path().rglob("*")) == before


LOG = "onednn_verbose,v1,{},exec,cpu,eltwise,jit,forward_inference,data:f32::blocked:a::f0,{},alg:eltwise_abs,2,0.1"


@pytest.mark.parametrize(
    "text",
    [
        "--eltwise --alg={} 2",
        "--eltwise --alg=abs --{}=1 2",
        "--eltwise --alg=abs --attr-post-ops={} 2",
        "--eltwise --match=({} 2",
        "--eltwise --batch={}",
        LOG.format("primitive", "{}"),
        "func @f(%x: f32[2]) {{ %y = {} }}",
    ],
)
def test_odd_text_in_errors(command, text):
    Path(name := "in\x1b[1m").write_text(text.format(ODD.replace("\r", "")))
    assert "in\\x1b[1m:1:" in shown(command(["compile", name]), 2)


def test_odd_text_in_a_models_errors(command):
    proto = model('(float[2] x) => (y) {y = Gelu<approximate = "">(x)}')
    proto.graph.node[0].attribute[0].name = proto.graph.node[0].name = ODD
    assert "\\x1b[31m" in shown(command(f"compile {saved(Path(), proto)}"), 2)


def test_a_batch_cannot_add_to_the_program_that_it_stands_for(command):
    for option in ("dt=f32[2]){return%src}//", "tag=a}){return%src}//", "alpha=1)|>exp(", "attr-post-ops=exp)|>abs("):
        assert "func @" not in shown(
            command(["compile", "--emit", "ir", "--eltwise", "--alg=elu", f"--{option}", "2"]), 2
        )


def test_names_in_an_export(command):
    odd = Winner(ODD, ODD, {"schedule": ODD, ODD: 1}, 1.0, "a" * 64)
    Path("in.json").write_text(to_json([odd]))
    shown(command("cache import in.json"))
    assert "[bold]:smile:" in shown(command("cache list"))
    assert (store.winners(), json.loads(shown(command("cache export")))["winners"]) == ([odd], [odd._asdict()])
    with sqlite3.connect(store.store_path()) as database:
        assert database.execute("SELECT gpu FROM winners").fetchall() == [(ODD,)]


@pytest.mark.parametrize(
    ("name", "refused"),
    [("../y", ".npz"), ("a\\..\\y", ".npz"), ("a\0b", ".npz"), ("__metadata__", ".safetensors"), ("/fc/out..0", "")],
)
@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_names_in_a_file_of_results(command, name, refused, suffix):
    Path("m.dnn").write_text(program("%x: f32[2]", f"%{json.dumps(name)} = abs(%x)", f"%{json.dumps(name)}"))
    status, _, err = command(f"run m.dnn -o out{suffix}")
    if suffix == refused:
        assert (status, "cannot hold a tensor named" in err, sorted(os.listdir())) == (2, True, ["m.dnn"])
    else:
        assert list(read_tensors(Path(f"out{suffix}"))) == [name]


def test_half_of_a_character_is_no_name():
    with pytest.raises(dnnc.Error, match="surrogate"):
        dnnc.parse(program(r'%"\ud800": f32[2]', "%y = abs(1)"))


class Marker:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def pickled_member(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", pickle.dumps(Marker()))


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(pickle.dumps(Marker())),
        lambda path: torch.save({"x": Marker()}, path),
        lambda path: (np.savez("made.npz", x=np.array([Marker()])), os.rename("made.npz", path)),
        pickled_member,
    ],
    ids=["pickle", "torch", "objects", "member"],
)
def test_nothing_is_unpickled(command, write):
    lines = {
        **{f"x{suffix}": "run m.dnn --inputs {}" for suffix in (".npz", ".safetensors", ".pt")},
        **{"x.onnx": "compile {}", "x.dnn": "compile {}", "x.pkl": "compile {}", "x.json": "cache import {}"},
        "m.safetensors": "compile m.dnn",
    }
    for name, line in lines.items():
        write(Path(name))
        assert name in shown(command(line.format(name)), 2)
    assert not os.path.exists("unpickled")
