import torch
from support import DEVICE, compiled

from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.tuning import bench, session


def test_a_wide_cell_may_sum_in_any_order_but_not_skip_a_row(monkeypatch):
    graph = expand(compiled("%x: f16[60, 26, 900], %w: f16[1, 1, 900, 1, 900]", "%y = rnn(%x, %w, %w)").function, {})
    tensors = [torch.empty(x.shape, dtype=torch.half, device="meta") for x in graph.inputs]
    stages = Executable(graph).plan(tensors, (), {}, Target(), session.chooser).stages
    monkeypatch.setattr(bench, "Timer", lambda _: None)
    trial = bench.Bench(next(x.region for x in stages if x.region.recurrence), {}, DEVICE)
    (y,), x, w = (trial._tensors[buffer] for buffer in trial._written), *(torch.randn(n, 900) / 32 for n in (26, 900))

    def run(pieces, rows=26):
        h = x.half()
        for step in range(60):
            h = (x + sum(map(torch.mm, h.float().chunk(pieces, 1), w.chunk(pieces)))).tanh().half()
            y[step, :rows] = h[:rows]

    assert [trial.is_right(lambda x=x: run(*x)) for x in ([1], [4], [9], [4, 25])] == [True, True, True, False]


def test_a_widened_result_has_the_precision_that_it_was_rounded_to(monkeypatch):
    graph = expand(compiled("%x: f32[64]", "%h = sin(%x) : bf16  %y = reorder(%h) : f32").function, {})
    (stage,) = Executable(graph).plan([torch.empty(64, device="meta")], (), {}, Target(), session.chooser).stages
    monkeypatch.setattr(bench, "Timer", lambda _: None)
    trial = bench.Bench(stage.region, {}, DEVICE)
    y = trial._tensors[trial._written[0]]
    assert [trial.is_right(lambda x=x: y.fill_(x)) for x in (1, 1 + 2**-7, 1.1)] == [True, True, False]
