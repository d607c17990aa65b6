"""Calls into dnnc under torch.compile and torch.export, against the same calls made eagerly."""

import copy
import io
import runpy

import pytest
import torch
from support import DEVICE, ROOT, compiled, randn, tensor
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils import _pytree as pytree

import dnnc
from dnnc import ops

INPUTS, HIDDEN = 5, 8
pytestmark = [
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
    pytest.mark.usefixtures("kernels_and_no_earlier_graphs"),
]
LayerNormLSTM = runpy.run_path(ROOT / "examples/layer_norm_lstm.py")["LayerNormLSTM"]


class Graphs:
    """A backend like aot_eager, which lists dnnc's ops in each graph."""

    def __init__(self):
        self.forward, self.backward = [], []

    def compile(self, function, fullgraph=True, **options):
        def listing(into):
            def compiler(module, _):
                into.append([str(node.target) for node in module.graph.nodes if str(node.target).startswith("dnnc")])
                return make_boxed_func(module)

            return compiler

        backend = aot_autograd(fw_compiler=listing(self.forward), bw_compiler=listing(self.backward))
        return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def results_and_gradients(function, arguments, weights):
    def leaf(x):
        return x.detach().requires_grad_() if x.is_floating_point() else x

    arguments = pytree.tree_map_only(torch.Tensor, leaf, arguments)
    results = function(*arguments)
    loss = sum(y.float().sin().sum() for y in pytree.tree_leaves(results) if y.requires_grad)
    sources = [x for x in pytree.tree_leaves((arguments, weights)) if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(loss, sources) if sources else ()


def assert_like_eager(traced, function, *arguments, weights=(), tolerance=1e-4):
    weights = [*weights, *(function.parameters() if isinstance(function, nn.Module) else ())]
    got, expected = (results_and_gradients(f, arguments, weights) for f in (traced, function))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def recurrent(**options):
    return dnnc.nn.Recurrent(LayerNormLSTM(INPUTS, HIDDEN), **options)


def states(*leading):
    return randn(*leading, HIDDEN), randn(*leading, HIDDEN)


LAYERS = {
    "lstm": (lambda: dnnc.nn.LSTM(INPUTS, HIDDEN, 2), lambda t, n: (randn(t, n, INPUTS), states(2, n))),
    "gru": (
        lambda: dnnc.nn.GRU(INPUTS, HIDDEN, batch_first=True, bidirectional=True),
        lambda t, n: (randn(n, t, INPUTS),),
    ),
    "unbatched rnn": (lambda: dnnc.nn.RNN(INPUTS, HIDDEN), lambda t, _: (randn(t, INPUTS), randn(1, HIDDEN))),
    "recurrent": (recurrent, lambda t, n: (randn(t, n, INPUTS), states(n))),
    "recurrent with lengths": (
        lambda: recurrent(batch_first=True),
        lambda t, n: (randn(n, t, INPUTS), states(n), torch.arange(n, device=DEVICE)),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_op_each_way_at_any_size(name):
    (make, arguments), graphs = LAYERS[name], Graphs()
    layer = make().to(DEVICE)
    traced = graphs.compile(layer)
    for steps, batch in [(4, 3), (3, 2), (INPUTS, HIDDEN), (2, 2)]:
        assert_like_eager(traced, layer, *arguments(steps, batch))
    assert graphs.forward == [["dnnc.forward.default"]] * 2  # static, then dynamic
    assert graphs.backward == [["dnnc.backward.default"]] * 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_backends_with_every_size_dynamic(backend):
    lstm, cell, head = (x.to(DEVICE) for x in (dnnc.nn.LSTM(INPUTS, INPUTS), recurrent(), nn.Linear(HIDDEN, 2)))
    blocked = compiled("%x: f32[T, N, 2]", "%y = softmax(%x, axis = 2) : {cab}")

    def model(x, state):
        return blocked(head(cell(lstm(x.tanh())[0] * 2, state)[0])) + 1

    traced = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    weights = [x for module in (lstm, cell, head) for x in module.parameters()]
    for steps, batch, stance in [(4, 3, "default"), (3, 2, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            arguments = randn(steps, batch, INPUTS), states(batch)
            assert_like_eager(traced, model, *arguments, weights=weights, tolerance=1e-3)


def test_a_product_with_every_size_dynamic():
    graphs = Graphs()
    traced = graphs.compile(lambda a, b: ops.matmul(a, b), dynamic=True)
    for m, k, n in [(3, 5, 7), (20, 33, 18)]:
        assert_like_eager(traced, torch.matmul, randn(m, k), randn(k, n))
    assert len(graphs.forward) == 1


def test_a_cell_with_no_weights_and_every_size_dynamic():
    cell = nn.Module()
    cell.forward = lambda x, h: (h * x).softmax(-1)
    layer = dnnc.nn.Recurrent(cell)
    traced = Graphs().compile(layer, dynamic=True)
    for width in (4, 6):
        assert_like_eager(traced, layer, randn(3, 2, width), randn(2, width))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    layer, x, graphs = dnnc.nn.GRU(INPUTS, HIDDEN, device=DEVICE), randn(4, 3, INPUTS), Graphs()
    with mode():
        torch.testing.assert_close(graphs.compile(layer)(x), layer(x))
    assert graphs.forward == [["dnnc.forward.default"]]


def test_autocast():
    layer = dnnc.nn.LSTM(INPUTS, HIDDEN, device=DEVICE)

    def model(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return layer(x)

    assert_like_eager(Graphs().compile(model), model, randn(4, 3, INPUTS), weights=layer.parameters(), tolerance=2e-2)


def test_dropout_between_layers():
    layer = dnnc.nn.GRU(INPUTS, HIDDEN, 2, dropout=1.0, device=DEVICE)
    traced = Graphs().compile(layer)
    for is_training in (True, False):
        assert_like_eager(traced, layer.train(is_training), randn(4, 3, INPUTS))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm(normalize):
    layer = normalize(dnnc.nn.GRU(INPUTS, HIDDEN, device=DEVICE), "weight_hh_l0")
    assert_like_eager(Graphs().compile(layer), layer, randn(4, 3, INPUTS))


@pytest.mark.parametrize(("is_sorted", "has_state"), [(False, False), (True, True), (True, False)])
def test_a_packed_sequence_stays_in_the_graph(is_sorted, has_state):
    layer, graphs = dnnc.nn.GRU(INPUTS, HIDDEN, device=DEVICE), Graphs()

    def model(x, state):
        y, h = layer(x, state)
        return y.data, h

    traced = graphs.compile(model, dynamic=True)
    for lengths in ([4, 2], [6, 3, 1]):
        x = pack_sequence([randn(n, INPUTS) for n in (lengths if is_sorted else lengths[::-1])], is_sorted)
        state = randn(1, len(lengths), HIDDEN) if has_state else None
        assert_like_eager(traced, model, x, state, weights=layer.parameters())
    assert graphs.forward == [["dnnc.forward.default"]]


def test_packing_and_padding_around_a_layer():
    layer, graphs = dnnc.nn.GRU(INPUTS, HIDDEN, device=DEVICE), Graphs()

    def model(x, lengths):
        y, _ = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0]

    assert_like_eager(graphs.compile(model, fullgraph=False), model, randn(4, 3, INPUTS), torch.tensor([2, 4, 1]))
    assert ["dnnc.forward.default"] in graphs.forward


@pytest.mark.parametrize("name", ["lstm", "recurrent"])
def test_cpu_tensors_stay_with_pytorch(name):
    (make, arguments), graphs = LAYERS[name], Graphs()
    layer, token = make(), dnnc.runtime.devices.INTERPRETING.set(False)
    try:
        assert_like_eager(graphs.compile(layer), layer, *pytree.tree_map(torch.Tensor.cpu, arguments(2, 3)))
    finally:
        dnnc.runtime.devices.INTERPRETING.reset(token)
    assert graphs.forward == [[]]


def test_programs_ops_and_jitted_functions():
    program = compiled(
        "%x: f32[B, 4], %w: f32[4]", "%y = mul(%x, %w) %i = reduce(%x, kind = argmax, axes = [1])", "%y, %i"
    )
    bound, gain = program.bind(w=randn(4)), randn(4).requires_grad_()

    @dnnc.jit
    def jitted(pair, *, scale):
        return {"sum": pair[0] * gain + pair[1] * scale, "flat": [pair[0].flatten()]}

    def model(x):
        y, index = program(x + 1, w=gain)
        return index, jitted((y, bound(x)[0]), scale=0.5), ops.reshape(ops.exp(x, dtype=torch.half), [x.shape[0], 2, 2])

    graphs = Graphs()
    traced = graphs.compile(model)
    for rows in (3, 5, 4, 7):
        assert_like_eager(traced, model, randn(rows, 4), weights=[gain])
    assert graphs.forward == [["dnnc.forward.default"] * 5] * 2


@pytest.mark.parametrize("function", [ops.relu, dnnc.jit(torch.relu), compiled("%x: f32[B]", "%y = relu(%x)")])
def test_compiled_directly(function):
    graphs = Graphs()
    assert_like_eager(graphs.compile(function), torch.relu, randn(5))
    assert graphs.forward == [["dnnc.forward.default"]]


def test_blocked_and_packed_tensors():
    unpack = compiled("%x: u4[B, K]", "%y = reorder(%x) : f32{aB4b}")

    def model(x, blocked):
        return unpack(x), ops.relu(dnnc.Typed(blocked, "f32[2, 3]{aB4b}"))

    traced = Graphs().compile(model)
    for rows, columns in [(2, 3), (3, 5)]:
        assert_like_eager(traced, model, (randn(rows, columns).abs() * 50).byte(), randn(2, 1, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[0],
        lambda x: x * 2 if len(x) > 4 else x * 3,
        lambda x: x * 2 if len(x) < 3 else x * 3,
        lambda x: x * torch.tensor(len(x)),
        lambda x: x[: len(x) // 2],
        lambda x: x.flatten() + x.new_ones(x.numel()),
    ],
)
def test_a_size_that_the_python_uses_stays_static(function):
    jitted = dnnc.jit(function)
    traced = Graphs().compile(lambda x: jitted(x), dynamic=True)
    for rows in (3, 6, 2):
        assert_like_eager(traced, function, randn(rows, 7))


def test_constants_that_change():
    traced = Graphs().compile(lambda x, scale, axis: ops.softmax(ops.mul(x, scale), axis))
    for scale, axis in [(0.5, 0), (1.5, 2), (2.5, 3), (2.5, 1)]:
        x = randn(2, 3, 2, 3)
        torch.testing.assert_close(traced(x, scale, axis), (x * scale).softmax(axis))


def test_follows_a_modules_mode_weights_and_identity():
    class Switch(nn.Linear):
        factor = 2

        @dnnc.jit
        def forward(self, x):
            return super().forward(x) * (self.factor if self.training else 1)

    module, x = Switch(3, 3, device=DEVICE), randn(2, 3)
    other = copy.deepcopy(module)
    other.factor = 5
    traced = Graphs().compile(lambda module, x: module(x))
    for change in (module.train, module.eval, lambda: setattr(module, "bias", nn.Parameter(randn(3))), module.train):
        change()
        assert_like_eager(lambda x: traced(module, x), module, x)
    assert_like_eager(lambda x: traced(other, x), other, x)


def test_a_cell_that_draws_follows_the_same_generator():
    cell = nn.Module()
    cell.forward = lambda x, h: nn.functional.dropout(x, 0.5) + h
    layer, graphs = dnnc.nn.Recurrent(cell), Graphs()
    traced = graphs.compile(layer)

    def seeded(function):
        return lambda *arguments: (torch.manual_seed(1), function(*arguments))[1]

    for steps, batch in [(4, 3), (3, 2), (5, 4)]:
        assert_like_eager(seeded(traced), seeded(layer), randn(steps, batch, HIDDEN), randn(batch, HIDDEN))
    assert len(graphs.forward) == 2


def test_a_size_that_depends_on_values_runs_outside_the_graph():
    x = tensor([-1, 2, 3])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert Graphs().compile(lambda x: ops.square(x[x > 0]), fullgraph=False)(x).tolist() == [4, 9]


def test_the_forward_op_checks_its_tensors():
    text = "func @f(%x: f32[B]) { %y = relu(%x) return %y }"
    with pytest.raises(dnnc.Error, match="was traced for"):
        torch.ops.dnnc.forward(text, [-1], [], [4], DEVICE, [randn(3)])


class Updates(nn.Module):
    program = compiled("%x: f32[B]", "%y = mul(%x, 2) %z = add(%x, 1)", "%y, %z")

    def forward(self, x, y):
        return self.program(ops.relu(x, out=x), out=(y, None))[1]


@pytest.mark.parametrize("how", ["aot_eager", "export"])
def test_out_stays_in_the_graph(how):
    x, y = tensor([-1, 2]), tensor([0, 0])
    if how == "export":
        traced = torch.export.export(Updates(), (x.clone(), y.clone())).module()
    else:
        traced = torch.compile(Updates(), backend=how, fullgraph=True)
    assert [traced(x, y).tolist(), x.tolist(), y.tolist()] == [[1, 3], [0, 2], [0, 4]]


@pytest.mark.parametrize(("y", "message"), [(randn(2, 2), "out="), (randn(2).requires_grad_(), "no part in autograd")])
def test_a_wrong_out_is_named(y, message):
    with pytest.raises(dnnc.Error, match=message):
        Graphs().compile(Updates(), fullgraph=False)(randn(2), y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dnnc.jit(lambda x: torch.fft.fft(x)), "cannot compile"),
        (lambda: ops.softmax, "needs 'axis'"),
        (lambda: dnnc.nn.GRU(4, 4, device=DEVICE), "must have 4 features"),
    ],
)
def test_mistakes_are_named(make, message):
    function = make()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=message):
        Graphs().compile(lambda x: function(x))(randn(2, 3))
    with pytest.raises(dnnc.Error, match=message):
        Graphs().compile(lambda x: function(x), fullgraph=False)(randn(2, 3))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["lstm", "recurrent"])
def test_an_exported_layer_is_saved_and_loaded(name, strict):
    make, arguments = LAYERS[name]
    layer, (steps, batch), file = make().to(DEVICE), torch.export.dims("steps", "batch", min=2), io.BytesIO()
    shapes = {0: steps, 1: batch}, ({int(name == "lstm"): batch},) * 2
    exported = torch.export.export(layer, arguments(4, 3), dynamic_shapes=shapes, strict=strict)
    assert [node.target for node in exported.graph.nodes].count(torch.ops.dnnc.call.default) == 1
    torch.export.save(exported, file)
    given = arguments(3, 2)
    torch.testing.assert_close(torch.export.load(file).module()(*given), layer(*given))


def test_the_ops_text_is_parsed_as_a_program():
    with pytest.raises(dnnc.Error, match="unexpected 'print'"):
        torch.ops.dnnc.call("print('hello')", [randn(1)])


def test_the_ops_that_inductor_sees_fit_in_a_comment():
    text, x = "func @f(%x: f32[N]) { // why\r\n%y = relu(%x)\nreturn %y }", randn(3)
    traced = make_fx(lambda x: torch.ops.dnnc.call(text, [x]), tracing_mode="fake")(x)
    (node,) = traced.graph.find_nodes(op="call_function", target=torch.ops.dnnc.forward.default)
    assert len(node.format_node().splitlines()) == 1
    assert torch.equal(traced(x)[0], x.relu())


def test_eager_calls_bypass_the_op():
    layer, x = dnnc.nn.GRU(INPUTS, HIDDEN, device=DEVICE), randn(4, 3, INPUTS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)[0].sum().backward()
        torch.ops.dnnc.call("func @f(%x: f32[T, N, C]) { %y = relu(%x) return %y }", [x])
    assert [event.name for event in profile.events() if event.name.startswith("dnnc::")] == ["dnnc::call"]
