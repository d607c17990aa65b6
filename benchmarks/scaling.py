"""Time and memory from a file to its kernels' source, at a usual size and at ten times that, with no GPU.

Exits with 1 if the larger takes over 12x of either. Each run is in a new process with the imports done, and no two
layers are alike, so neither fixed costs nor caches flatter the larger one. Arguments pick the inputs by name.
"""

import gc
import multiprocessing
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F

import dnnc
from dnnc.api.arguments import bind_dims
from dnnc.cli import sources
from dnnc.cli.emit import Stage, stage_text
from dnnc.cli.options import Problem
from dnnc.lowering.target import Target

FACTOR, TARGET, RUNS = 10, 12, 3
WIDTH = 64


def kernel_source(problem):
    return stage_text(problem, Stage.triton, Target(), is_local=False)


def from_file(path, dims=()):
    with sources.problems([str(path)], None, dims, None) as problems:
        return list(map(kernel_source, problems))


def from_function(function, *tensors):
    trace = dnnc.jit(function).trace(tensors, {})
    dims = bind_dims(trace.compiled.parameters, [*tensors, *trace.captured])
    return [kernel_source(Problem(Path(), trace.compiled, dims))]


def program(folder, parameters, statements, last):
    head = f"func @f({', '.join([f'%0: f16[B, {WIDTH}]', *parameters])}) {{"
    (path := folder / "program.dnn").write_text("\n".join([head, *statements, f"return %{last} }}"]))
    return partial(from_file, path, ["B=64"])


def program_layers(folder, size):
    layer = """%n{0} = layer_norm(%{0})  %p{0} = matmul(%n{0}, %w{0}) |> mul({1}.5) |> gelu_erf()
               %{1} = softmax(%p{0}, axis = 1) |> mul({1}.5) |> add(%{0})"""
    weights = [f"%w{n}: f16[{WIDTH}, {WIDTH}]" for n in range(size)]
    return program(folder, weights, [layer.format(n, n + 1) for n in range(size)], size)


def program_chain(folder, size):
    return program(folder, [], [f"%{n + 1} = mul(%{n}, {n}.5) |> tanh()" for n in range(size)], size)


def model(folder, inputs, outputs, nodes, weights, dims):
    graph = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    onnx.save(proto, path := folder / "model.onnx")
    return partial(from_file, path, dims)


def model_layers(folder, size):
    """With arithmetic on shapes, as exporters write it, and a cache that goes in and out of each layer."""
    layer = """k{0} = Constant<value_float = {0}.5>()
               n{0} = LayerNormalization(x{0}, gain)  p{0} = MatMul(n{0}, w{0})  q{0} = Mul(p{0}, k{0})
               new{0} = Add(q{0}, old{0})  s{0} = Shape<end = 1>(q{0})  t{0} = Concat<axis = 0>(s{0}, heads)
               h{0} = Reshape(new{0}, t{0})  e{0} = Softmax(h{0})  m{0} = Mul(e{0}, k{0})
               f{0} = Flatten(m{0})  x{1} = Add(f{0}, x{0})"""
    weights = {"gain": np.ones(WIDTH, "f"), "heads": [4, -1]}
    weights |= {f"w{n}": np.ones((WIDTH, WIDTH), "f") for n in range(size)}
    inputs = [f"float[B, {WIDTH}] x0", *(f"float[?, {WIDTH}] old{n}" for n in range(size))]
    outputs = [f"x{size}", *(f"new{n}" for n in range(size))]
    return model(folder, inputs, outputs, [layer.format(n, n + 1) for n in range(size)], weights, ["B=64"])


def model_chain(folder, size):
    nodes = [f"s{n + 1} = Add(s{n}, zero)  x{n + 1} = LeakyRelu<alpha = {n}.5>(x{n})" for n in range(size)]
    nodes = ["s0 = Shape(x0)", *nodes, f"y = Reshape(x{size}, s{size})"]
    return model(folder, [f"float[B, {WIDTH}] x0"], ["y"], nodes, {"zero": 0}, ["B=64"])


def function_layers(_, size):
    linears = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(size)]

    def layers(x):
        for n, linear in enumerate(linears):
            x = x + F.gelu(linear(F.layer_norm(x, [WIDTH])) * (n + 0.5)).softmax(1) * (n + 0.5)
        return x

    return partial(from_function, layers, torch.ones(32, WIDTH))


def function_chain(_, size):
    def chain(x):
        for n in range(size):
            x = torch.tanh(x * (n + 0.5))
        return x

    return partial(from_function, chain, torch.ones(32, WIDTH))


def batch(folder, size):
    lines = "--eltwise --alg=elu --alpha={0} 64x96 --matmul --attr-post-ops=relu:{0} 64x96:96x32"
    (path := folder / "batch").write_text("\n".join(lines.format(n + 0.5) for n in range(size // 2)))
    return partial(from_file, path)


INPUTS = {
    ".dnn, layers": (program_layers, 12),
    ".dnn, statements in one kernel": (program_chain, 100),
    "ONNX, layers": (model_layers, 12),
    "ONNX, nodes in one kernel": (model_chain, 100),
    "jit, layers": (function_layers, 12),
    "jit, lines in one kernel": (function_chain, 100),
    "benchdnn, problems": (batch, 20),
}


def seconds(work):
    """Of the processor, which other processes do not add to."""
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_bytes(work):
    tracemalloc.start()
    work()
    return tracemalloc.get_traced_memory()[1]


def in_a_new_process(measure, work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    (process := context.Process(target=lambda: results.put(measure(work)))).start()
    process.join()
    return results.get() if process.exitcode == 0 else sys.exit(1)


def costs(make, size):
    with tempfile.TemporaryDirectory() as folder:
        work = make(Path(folder), size)
        return min(in_a_new_process(seconds, work) for _ in range(RUNS)), in_a_new_process(peak_bytes, work)


def main():
    torch.set_num_threads(1)  # a forked process would wait for threads that it lacks
    print("| input | sizes | seconds | ratio | MB | ratio |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    ratios = []
    for name, (make, size) in INPUTS.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder), 2)()
        gc.freeze()  # or each new process would copy all of PyTorch's objects at its first collection
        (time_1, bytes_1), (time_10, bytes_10) = costs(make, size), costs(make, FACTOR * size)
        ratios += [time_10 / time_1, bytes_10 / bytes_1]
        times = f"{time_1:.2f}, {time_10:.2f} | {ratios[-2]:.1f}x"
        memory = f"{bytes_1 / 1e6:.1f}, {bytes_10 / 1e6:.1f} | {ratios[-1]:.1f}x"
        print(f"| {name} | {size}, {FACTOR * size} | {times} | {memory} |", flush=True)
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
