"""`torch.compile(backend="dnnc")` against eager PyTorch."""

import copy
import functools
import importlib.metadata
import sys
import tomllib

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ROOT, randn, tensor
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from dnnc.frontends.backend import backend
from dnnc.runtime.devices import INTERPRETING

pytestmark = [
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
    pytest.mark.usefixtures("kernels_and_no_earlier_graphs"),
]
traces_fused_layers = pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot trace their ops")


class Compiled:
    """A compiled function, with the programs of each of its graphs and the ops that were left to PyTorch."""

    def __init__(self, function, capsys, **options):
        self.graphs, self.fallbacks, self._capsys = [], [], capsys
        self._compiled = torch.compile(function, backend=self._backend, **{"fullgraph": True} | options)

    def _backend(self, module, inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DNNC_VERBOSE", "1")
            compiled = backend(module, inputs)
        lines = (line.split() for line in self._capsys.readouterr().err.splitlines())
        self.fallbacks += [words[2] for words in lines if words[:2] == ["dnnc:", "fallback"]]
        nodes = (node for part in module.modules() for node in part.graph.nodes)
        self.graphs.append([node.args[0] for node in nodes if node.target is torch.ops.dnnc.call.default])
        return compiled

    def __call__(self, *arguments):
        return self._compiled(*arguments)

    @property
    def regions(self):
        return list(map(len, self.graphs))


@pytest.fixture
def compile_(capsys):
    return functools.partial(Compiled, capsys=capsys)


def outcome(function, arguments, module):
    """The results, their strides, the gradients, and all that a call may change."""
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in arguments]
    given = [x.clone() for x in leaves]
    results = pytree.tree_leaves(function(*given))
    sources = [x for x in (*leaves, *module.parameters()) if x.requires_grad]
    loss = sum(y.float().sin().sum() for y in results if y.requires_grad)
    gradients = torch.autograd.grad(loss, sources, allow_unused=True) if torch.is_tensor(loss) else ()
    strides = [[stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1] for y in results]
    return results, strides, [y.requires_grad for y in results], gradients, given, list(module.buffers())


def assert_like_eager(compiled, function, *arguments, tolerance=1e-4):
    module = function if isinstance(function, nn.Module) else nn.Module()
    twin = copy.deepcopy(module)
    expected = outcome(twin if module is function else function, arguments, twin)
    torch.testing.assert_close(outcome(compiled, arguments, module), expected, rtol=tolerance, atol=tolerance)


def indices(bound, *shape):
    return torch.randint(bound, shape).to(DEVICE)


def test_the_entry_point():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert importlib.metadata.EntryPoint("dnnc", points["dnnc"], "torch_dynamo_backends").load() is backend


@pytest.mark.parametrize("name", ["ResNet-50", "BERT-base", "LSTM language model"])
def test_the_benchmarks_models_train_as_in_eager_with_nothing_left_to_pytorch(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    assert importlib.import_module("models").check_tiny(name) == []
    assert "dnnc: launch model_backward" in (log := capsys.readouterr().err)
    assert "dnnc: fallback" not in log


def test_a_network_is_one_region_with_any_batch_and_keeps_running_statistics(compile_):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1)
    model = nn.Sequential(*layers).to(DEVICE)
    compiled = compile_(model)
    for batch in (2, 3, 5):
        assert_like_eager(compiled, model, randn(batch, 2, 4, 5))
    with torch.no_grad():
        assert_like_eager(compiled, model.eval(), randn(2, 2, 4, 5).to(memory_format=torch.channels_last))
    assert (compiled.regions, compiled.fallbacks) == ([1, 1, 1], [])


def test_running_statistics_are_updated_together(compile_):
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(3))).to(DEVICE)
    (compiled := compile_(model))(x := randn(5, 4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    calls = [event.name for event in profile.events()]
    assert (calls.count("aten::_foreach_copy_"), calls.count("aten::copy")) == (2, 0)


def test_inputs_may_swap_their_values(compile_):
    def swap(x, y):
        old = x.clone()
        x.copy_(y.cumsum(0))
        y.copy_(old)
        return x * 2

    assert_like_eager(compile_(swap), swap, randn(4), randn(4))


def test_a_new_image_size_compiles_again(compile_):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, 2), nn.Tanh(), nn.MaxPool2d(2)).to(DEVICE)
    compiled = compile_(model, dynamic=True)
    for batch, size in [(3, 5), (4, 5), (4, 7)]:
        assert_like_eager(compiled, model, randn(batch, 2, size, size + 1))
    assert (compiled.regions, compiled.fallbacks) == ([1, 1], [])


@pytest.mark.parametrize("is_training", [True, pytest.param(False, marks=traces_fused_layers)])
def test_a_transformer_layer_at_any_size(compile_, is_training):
    model = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True, device=DEVICE).train(is_training)
    compiled = compile_(model, dynamic=True)
    for batch, length in [(3, 5), (4, 3)]:
        with torch.set_grad_enabled(is_training):
            assert_like_eager(compiled, model, randn(batch, length, 8))
    assert (compiled.regions, compiled.fallbacks) == ([1], [])


@traces_fused_layers
@torch.no_grad()
def test_the_fused_ops_of_transformer_layers_with_masks(compile_):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True, device=DEVICE).eval()

    def model(x, padding, ahead):
        return layer(x, src_key_padding_mask=padding), *layer.self_attn(x, x, x, attn_mask=ahead)

    compiled, ahead = compile_(model), torch.ones(4, 4, dtype=torch.bool, device=DEVICE).triu(1)
    assert_like_eager(compiled, model, randn(3, 4, 8), ahead[1:], ahead)
    assert (compiled.regions, compiled.fallbacks) == ([1], [])


@pytest.mark.parametrize(
    ("function", "fallbacks"),
    [
        (lambda x: x / x.shape[0] + torch.arange(x.shape[1], device=x.device), []),
        (lambda x: x.exp().flatten() * x.new_ones(x.numel()), ["new_ones"]),
        (lambda x: x.exp()[:, 1:].sin() + x[:, -1:], ["getitem", "getitem"]),
        (lambda x: x.tanh().reshape(x.shape[1], -1).t().softmax(0), []),
    ],
)
def test_sizes_stay_dynamic(compile_, function, fallbacks):
    compiled = compile_(function, dynamic=True)
    for shape in [(3, 5), (6, 4), (4, 7)]:
        assert_like_eager(compiled, function, randn(*shape))
    assert (len(compiled.graphs), compiled.fallbacks) == (1, fallbacks)


def test_a_number_that_changes_does_not_keep_compiling(compile_):
    compiled, x = compile_(lambda x, rate: (x * rate).exp()), randn(4)
    for rate in (0.5, 0.25, 0.125, 2.0):
        torch.testing.assert_close(compiled(x, rate), (x * rate).exp())
    assert len(compiled.graphs) == 2


def test_missing_ops_run_between_regions_and_are_listed(compile_):
    def function(x, y):
        return (x.exp().cumsum(1) * 2 + y.sort(0).values).tanh()

    compiled = compile_(function)
    assert_like_eager(compiled, function, randn(3, 4), randn(3, 4))
    assert (compiled.regions, compiled.fallbacks) == ([2], ["cumsum", "sort"])


def test_cpu_tensors_stay_with_pytorch(compile_):
    compiled, x, token = compile_(lambda x: x.exp() + 1), torch.randn(3), INTERPRETING.set(False)
    try:
        assert torch.equal(compiled(x), x.exp() + 1)
    finally:
        INTERPRETING.reset(token)
    assert (compiled.regions, compiled.fallbacks) == ([0], [])


def changes_its_argument(x, y):
    x.mul_(y).tanh_()
    return x * y


def changes_a_base(x, y):
    view = (z := x.exp() + 0).t()
    z += y
    return view.sin(), view


def changes_a_view(x, y):
    z = (x @ y.t()) * 1
    w = z.sin()
    z = z.clone()
    z[0] = 2
    z[:, 1].mul_(w[0])
    return z.cos() * w


def changes_what_a_region_saved(x, y):
    z = x.cumsum(0)
    w = (z + y).sin()
    z[0] = 0
    return w, z


def reads_before_a_change(x, y):
    z = x + y
    x.index_fill_(0, torch.arange(1, device=x.device), 5)
    return z + x


def changes_a_shape(x, y):
    z = x[:, :3] * y[:, :3]
    w = z + 1
    return z.t_() * w


def without_gradients(x, y):
    with torch.no_grad():
        z = y.exp()
    return x * z + y.detach() * (y > 0), z


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    "function",
    [
        changes_its_argument,
        changes_a_base,
        changes_a_view,
        changes_what_a_region_saved,
        reads_before_a_change,
        changes_a_shape,
        without_gradients,
        lambda x, y: x * y.detach(),
        lambda x, y: x.new_ones(5, 4).index_copy_(0, torch.arange(3, device=x.device), y),
        lambda x, y: Reversed.apply(x * y).exp() + x,
        lambda x, y: checkpoint(lambda z: z.sin() @ y.t(), x * 2, use_reentrant=False).tanh(),
        lambda x, y: torch.vmap(torch.dot)(x.exp(), y) + 1,
        lambda x, y: ((x.t() * 2).exp(), (x + y)[:, ::2], x.sum(0).expand(2, 4), x.t().contiguous(), *y.exp().max(1)),
        lambda x, y: x * torch.tensor([1.0, 2, 3, 4], device=x.device) + y[x.argmax(0) - 3, y.argmin(0)],
    ],
)
def test_aliases_changes_and_gradients_are_pytorchs(compile_, function):
    assert_like_eager(compile_(function), function, randn(3, 4), randn(3, 4))


def test_results_share_memory_where_pytorchs_do(compile_):
    def function(x):
        y = x + 1
        return x[1], y, y.view(-1), y.clone(), x + 1

    row, y, flat, *others = compile_(function)(x := randn(2, 3))
    assert (row.data_ptr(), flat.data_ptr()) == (x[1].data_ptr(), y.data_ptr())
    assert len({z.data_ptr() for z in (y, *others)}) == 3


def test_a_saved_buffer_that_the_graph_then_changes(compile_):
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Buffer(randn(4))

        def forward(self, x):
            y = (x + self.scale).sin()
            self.scale.mul_(0.5)
            return y

    model = Decaying()
    assert_like_eager(compile_(model), model, randn(3, 4))


def test_an_optimizers_step(compile_):
    @torch.no_grad()
    def step(weight, velocity, gradient):
        velocity.mul_(0.9).add_(gradient)
        weight.add_(velocity, alpha=-0.1)

    ours = [nn.Parameter(randn(3, 4)), randn(3, 4), randn(3, 4)]
    theirs, compiled = copy.deepcopy(ours), compile_(step)
    compiled(*ours), step(*theirs)
    torch.testing.assert_close(ours, theirs)
    assert (compiled.regions, compiled.fallbacks) == ([1], [])


def test_pytorchs_answers_where_definitions_differ(compile_):
    def function(x, halves, octets):
        lrn = F.local_response_norm(x.view(1, 4, 1), 2, 2.0, 1.0, 1.0)
        return (
            lrn,
            (5.0**x).long(),
            halves.to(torch.int8),
            octets + octets,
            (octets.long() * 3).byte(),
            octets.long() * 2**62,
        )

    arguments = tensor([1, 2, 3, 4]), tensor([0.5, 1.5, 2.75, -2.75]), tensor([200, 7], torch.uint8)
    torch.testing.assert_close(compile_(function)(*arguments), function(*arguments))


def test_autocast(compile_):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4), nn.LayerNorm(4)).to(DEVICE)
    compiled = compile_(model)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_like_eager(compiled, model, randn(3, 8), tolerance=5e-2)
    assert (compiled.regions, compiled.fallbacks) == ([1], [])


def test_dropout_draws_anew_follows_the_seed_and_keeps_its_mask_for_the_gradient(compile_):
    compiled = compile_(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(2000, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    (first, beside), (second, _) = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], first)
    assert not torch.equal(first, second)
    assert not torch.equal(first, beside)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.05)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_attention_with_dropout(compile_):
    """With the identity for values, the result is the weights, and so shows the mask."""

    def attend(q, k, v, p):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=True)

    q, k = randn(2, 4, 8, 8).requires_grad_(), randn(2, 2, 8, 8).requires_grad_()
    v, compiled = torch.eye(8, device=DEVICE).expand(2, 2, 8, 8), compile_(attend)
    got, weights = compiled(q, k, v, 0.5), attend(q, k, v, 0.0)
    expected = weights * (got != 0) * 2
    assert (got != 0).sum().item() == pytest.approx((weights != 0).sum().item() / 2, rel=0.25)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), [q, k])] for y in (got, expected)))
    assert compiled.fallbacks == []


def test_embeddings_and_cross_entropy(compile_):
    def loss(table, tokens, labels):
        logits = F.embedding(tokens, table, padding_idx=1) @ table.t()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=2, label_smoothing=0.1)

    compiled = compile_(loss)
    for length in (5, 6, 7):
        assert_like_eager(compiled, loss, randn(9, 4), indices(9, 3, length), indices(9, 3, length))
    assert (compiled.regions, compiled.fallbacks) == ([1, 1], [])


def test_long_rows_are_padded_inside_a_region(compile_):
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        return y, y.log_softmax(1)

    compiled = compile_(function)
    assert_like_eager(compiled, function, randn(3, 4), randn(1001, 4), randn(1001), tolerance=1e-3)
    assert "pad(" in compiled.graphs[0][0]


def test_options_are_refused():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="takes no mode"):
        torch.compile(torch.exp, backend=backend, mode="max-autotune")(randn(3))
