"""Loading, mistakes, the backend and the commands."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
from frontends.onnx_support import assert_like_onnxruntime, call, loaded, model, normal, saved
from typer.testing import CliRunner

import dnnc
from dnnc.cli.main import app
from dnnc.onnx import Backend

LAYER = "(float[N, 4] x) => (float[N, 3] y) {m = MatMul(x, w) y = Relu(m)}"


def test_one_error_lists_all_that_is_missing(tmp_path):
    text = """(float[3] x, bool c, int16 i) => (y) {
        a = NonZero(x) b = local.Mystery(x) d = NonZero(x)
        y = If(c) <then_branch = t () => (z) {z = Det(x)}, else_branch = e () => (z) {z = Relu(x)}>}"""
    with pytest.raises(dnnc.Error, match=r"these ops: 'local.Mystery', Det, NonZero; and these types: int16"):
        dnnc.load(saved(tmp_path, model(text)))
    assert not Backend.is_compatible(model(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[4] x, int64[2] s) => (y) {y = Reshape(x, s)}", "Reshape node 'y'.*depends on the values of 's'"),
        ("(float[4] x) => (y) {y = Add(x, ghost)}", "gives 'ghost'"),
        ("(float[4] x) => (y) {y = Relu(x) y = Relu(x)}", "'y' is defined twice"),
        ("(float[4] x) => (y) {y = Relu<slope = 1>(x)}", "slope"),
        ("(float[4] x, int32[4] i) => (y) {y = Add(x, i)}", "Add node 'y' is malformed"),
        ("(float[4] x) => (y) {y = Cast<to = 5>(x)}", "no type int16"),
        ("(float[1, 1, 4] x) => (y) {y = MaxPool<kernel_shape = [2], strides = [0]>(x)}", "MaxPool node 'y'"),
        (
            '(float[1, 1, T] x) => (y) {y = MaxPool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(x)}',
            "size of T",
        ),
        ('(float[4] x) => (y) {y = Gelu<approximate = "tan">(x)}', "did you mean 'tanh'"),
        ('(float[4] x) => (y) {y = Einsum<equation = "i;->i">(x)}', "is no equation"),
        ("(float[] x) => (y) {y = Relu(x)}", "input 'x' has no shape"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, text, message):
    with pytest.raises(dnnc.Error, match=message):
        dnnc.load(saved(tmp_path, model(text)))


@pytest.mark.parametrize("length", [0, 7, 60])
def test_a_file_that_is_cut_short(tmp_path, length):
    (path := tmp_path / "model.ONNX").write_bytes(model(LAYER, w=normal(4, 3)).SerializeToString()[:length])
    with pytest.raises(dnnc.Error, match="not an ONNX model"):
        dnnc.load(path)


def test_names_stay_text(tmp_path):
    proto, names = model(LAYER, w=normal(4, 3)), {"x": 'a"\n) {', "w": "../self", "m": "y_1", "y": "é\\'''"}
    graph = proto.graph
    for entry in (*graph.input, *graph.output, *graph.initializer):
        entry.name = names[entry.name]
    for side in (side for node in graph.node for side in (node.input, node.output)):
        side[:] = [names[name] for name in side]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "2 * s + 1"
    function = assert_like_onnxruntime(saved(tmp_path, proto), normal(2, 4)).function
    assert [p.name.text for p in function.parameters] == [names["x"], names["w"]]
    assert (function.returns[0].text, function.dim_names) == (names["y"], ["_2_s_1"])


def test_outputs_that_are_inputs_weights_or_each_other(tmp_path):
    text = "(float[2] x, float[2] unused) => (x, w, a, b) {a = Neg(x) b = Identity(a)}"
    function = assert_like_onnxruntime(saved(tmp_path, model(text, w=normal(3))), [normal(2), normal(2)])
    assert [name.text for name in function.function.returns] == ["x", "w", "a", "b"]


def test_a_model_becomes_a_program_with_weights(tmp_path):
    module, x = dnnc.load(path := saved(tmp_path, model(LAYER, w=normal(4, 3)))), normal(2, 4)
    (tmp_path / "m.dnn").write_text(str(module))
    safetensors.torch.save_file(module.weights, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(call(loaded(tmp_path / "m.dnn"), x), call(loaded(path), x))


def with_external_data(folder):
    folder.mkdir()
    return saved(folder, model(LAYER, w=normal(4, 3)), save_as_external_data=True, location="w.bin", size_threshold=0)


def test_external_data(tmp_path, monkeypatch):
    path = with_external_data(tmp_path / "model")
    assert_like_onnxruntime(path, normal(2, 4))
    monkeypatch.chdir(path.parent)
    assert dnnc.load(path.name).weights["w"].shape == (4, 3)
    with pytest.raises(dnnc.Error, match="has not been loaded"):
        Backend.prepare(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    "location", ["../outside/w.bin", "absolute", "link.bin", "linked/w.bin", "gone.bin", "short.bin"]
)
def test_external_data_stays_in_its_folder(tmp_path, location):
    path, outside = with_external_data(tmp_path / "model"), with_external_data(tmp_path / "outside").with_name("w.bin")
    path.with_name("link.bin").symlink_to(outside)
    path.with_name("linked").symlink_to(outside.parent)
    path.with_name("short.bin").write_bytes(b"1234")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = str(outside) if location == "absolute" else location
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(dnnc.Error, match="cannot read its external data"):
        dnnc.load(path)


def test_the_backend_imports_again_for_values_that_shape_the_graph():
    prepared, x = Backend.prepare(model("(float[] x, int64[2] s) => (y) {y = Reshape(x, s)}")), normal(6)
    for shape in ([2, 3], [3, 2], [2, 3]):
        np.testing.assert_array_equal(prepared.run({"s": np.array(shape), "x": x})["y"], x.reshape(shape))
    with pytest.raises(dnnc.Error, match="must be float32, not float64"):
        prepared.run([x.astype(float), np.array([1, 6])])


def test_the_rest_of_the_backend():
    x = normal(2, 4)
    np.testing.assert_array_equal(Backend.run_node(onnx.helper.make_node("Add", ["x", "x"], ["y"]), [x, x])[0], x + x)
    np.testing.assert_array_equal(
        Backend.run_model(model(LAYER, w=np.eye(4, 3, dtype="f")), x, "CPU").y, x[:, :3].clip(0)
    )
    assert Backend.is_compatible(model(LAYER, w=normal(4, 3)))
    with pytest.raises(dnnc.Error, match="no device 'CUDA:99'"):
        Backend.prepare(model(LAYER, w=normal(4, 3)), "CUDA:99")


def test_the_commands_take_models(tmp_path):
    path = str(saved(tmp_path, model(LAYER, w=normal(4, 3))))
    (run,) = json.loads(CliRunner().invoke(app, ["run", path, "--dim", "N=2", "--check", "--json"]).stdout)
    assert [(result["name"], result["shape"], result["passed"]) for result in run["results"]] == [("y", [2, 3], True)]
    assert dnnc.parse(CliRunner().invoke(app, ["compile", path, "--emit", "ir"]).stdout) == dnnc.load(path)


def test_onnx_is_optional():
    script = """
import sys, dnnc, dnnc.cli.main, pytest
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
for use in (lambda: dnnc.load("model.onnx"), lambda: dnnc.onnx):
    pytest.raises(dnnc.Error, use).match("`onnx` extra")
del sys.modules["onnx"]
assert dnnc.onnx.Backend.supports_device("CPU")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
