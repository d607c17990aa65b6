from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, assert_same, compiled, randn

import dnnc
from dnnc import ops
from dnnc.runtime.devices import target_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("count", [7, 3_000_001])
@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x.pin_memory(), lambda x: x.T, lambda x: x[::2]])
def test_to_and_from_the_host(count, prepare):
    host = prepare(torch.randn(4, count))
    on_gpu = ops.reorder(host, dtype=torch.half, device="cuda")
    assert on_gpu.is_cuda
    assert torch.equal(on_gpu.cpu(), host.half())
    back = ops.reorder(on_gpu, dtype=torch.float, device="cpu")
    assert back.is_cpu
    assert torch.equal(back, host.half().float())
    assert ops.reorder(on_gpu, dtype=torch.float, device="cpu", out=host) is host
    assert torch.equal(host, back)


def test_gradients_return_to_their_engine():
    x = torch.randn(300, 2000, requires_grad=True)
    compiled("%x: f32[A, B] on cpu", "%y = square(%x) : on cpu")(x).sum().backward()
    assert_same(x.grad, 2 * x.detach())


def test_an_undeclared_cpu_tensor_is_an_error():
    with pytest.raises(dnnc.Error, match="is on cpu, but must be on cuda:0"):
        ops.relu(torch.ones(3))
    with pytest.raises(dnnc.Error, match="there is no cuda:99"):
        ops.reorder(randn(3), device="cuda:99")


def test_a_gpu_by_number():
    last = f"cuda:{torch.cuda.device_count() - 1}"
    x = randn(5, 7)
    moved = ops.reorder(x, layout="ba", device=last)
    assert (str(moved.device), moved.stride()) == (last, (1, 5))
    assert_same(ops.relu(moved), x.relu())
    assert_same(compiled(f"%x: f32[5, 7] on {last}, %z: f32[]", "%y = add(%x, %z)")(moved, x[0, 0]), x + x[0, 0])


def test_work_is_ordered_on_the_current_stream():
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    ops.add(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        y = ops.add(x.fill_(5), 1)
    side.synchronize()
    assert_same(y, [6] * 1000)


def test_a_cuda_graph_resets_the_scratch():
    x, graph = randn(64, 131072), torch.cuda.CUDAGraph()
    ops.softmax(x, 1)
    assert ops.softmax.kernels[0].config.lag
    with torch.cuda.graph(graph):
        y = ops.softmax(x, 1)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, x.softmax(1), rtol=1e-4, atol=0)


def test_threads_share_a_call_on_their_own_streams():
    function = compiled("%x: f32[B, 64], %w: f32[64, 64]", "%z = matmul(%x, %w)  %y = softmax(%z, axis = 1)")
    xs, w = randn(8, 100, 64), randn(64, 64)
    expected = [function(x, w) for x in xs]
    torch.cuda.synchronize()

    def count_wrong(at):
        with torch.cuda.stream(torch.cuda.Stream() if at % 2 else None):
            return int(sum((function(xs[at], w) != expected[at]).sum() for _ in range(500)))

    with ThreadPoolExecutor(len(xs)) as pool:
        assert list(pool.map(count_wrong, range(len(xs)))) == [0] * len(xs)


def test_a_call_does_not_wait_for_the_gpu():
    layer, x, passed = dnnc.nn.LSTM(64, 64, device="cuda"), randn(5, 3, 64), torch.cuda.Event()
    for cycles in [0] * 12 + [2 * 10**9]:
        torch.cuda._sleep(cycles)
        passed.record()
        for moved in [x.clone() for _ in range(5)]:
            layer(moved)[0].sum().backward()
    assert not passed.query()


def test_a_replayed_chain_follows_its_tensors_and_can_be_captured():
    body = "%a = matmul(%x, %w) |> tanh()  %b = matmul(%a, %w) |> tanh()  %y = matmul(%b, %w)"
    function, xs, ws = (
        compiled("%x: f16[B, 64], %w: f16[64, 64]", body),
        randn(3, 9, 64).half(),
        randn(2, 64, 64).half(),
    )
    cases = [(x, w, function(x, w)) for x in xs for w in ws]
    torch.cuda.synchronize()

    def are_right(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # so that all the launches are in flight at once
            results = [function(x, w) for x, w, _ in cases * 10]
            return all(torch.equal(y, expected) for y, (*_, expected) in zip(results, cases * 10, strict=True))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(are_right, [None, None, torch.cuda.Stream()]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(*cases[0][:2])
    function(*cases[1][:2])
    graph.replay()
    assert (len(function.kernels), torch.equal(y, cases[0][2])) == (3, True)


def test_the_bandwidth_from_the_properties_is_a_plausible_one():
    assert 1e5 < target_of(DEVICE).bytes_per_us < 2e7
