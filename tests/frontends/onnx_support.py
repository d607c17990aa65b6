"""Models in ONNX's text form, and onnxruntime as the judge."""

import numpy as np
import onnx
import onnxruntime
import torch
from support import DEVICE

import dnnc


def model(text, opset=21, **weights):
    """`text` is a graph without its name: `(float[N] x) => (float[N] y) {y = Relu(x)}`."""
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return parsed


def saved(folder, proto, **options):
    onnx.save(proto, path := folder / "model.onnx", **options)
    return path


def normal(*shape):
    return torch.randn(shape).numpy()


def loaded(path):
    """Compiled from the module's text, so that this too is shown to be right."""
    module = dnnc.load(path)
    again = dnnc.parse(str(module))
    assert again == module
    again.weights = module.weights
    return dnnc.compile(again)


def call(function, *arrays):
    return [y.cpu().numpy() for y in function.run([torch.tensor(x, device=DEVICE) for x in arrays])]


def assert_like_onnxruntime(path, *calls, tolerance=2e-5):
    """Each call is an array, or a list of them. Gives the function."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    function, session = loaded(path), onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for arrays in (arrays if isinstance(arrays, list) else [arrays] for arrays in calls):
        expected = session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)})
        for got, wanted in zip(call(function, *arrays), expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
    return function
