import pytest
import torch
from support import compiled

from dnnc.lowering.schedules import ranked_configs
from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.tuning import session, store, table
from dnnc.tuning.winners import read_winners


def stage(parameters, body, target=Target()):
    graph = expand(compiled(parameters, body).function, {})
    tensors = [torch.empty(x.shape, dtype=x.dtype.storage, device="meta") for x in graph.inputs]
    return Executable(graph).plan(tensors, (), {}, target, session.chooser).stages[0]


def linear(rows=250, dtype="bf16", target=Target()):
    return stage(f"%x: {dtype}[{rows}, 4096], %w: {dtype}[4096, 4096]", "%y = inner_product(%x, %w) |> relu()", target)


def test_an_entry_serves_other_post_ops_and_near_sizes():
    found = linear()
    assert found.config == table.find(found.region) != ranked_configs(found.region)[0]


@pytest.mark.parametrize("change", [{"rows": 700}, {"dtype": "f32"}, {"target": Target("another GPU")}])
def test_the_model_serves_the_rest(change):
    found = linear(**change)
    assert (table.find(found.region), found.config) == (None, ranked_configs(found.region)[0])


def test_a_stored_winner_goes_first():
    region = linear().region
    store.save(region, winner := ranked_configs(region)[30], 1.0)
    assert linear().config == winner


@pytest.mark.parametrize("winner", [x for x in read_winners(table.FILE) if x.name[:4] != "cell"], ids=lambda x: x.name)
def test_entries_are_still_legal(winner):
    rows, *widths = winner.name.split(", ")[1].split()[-1].split("x")
    if widths[1:]:
        found = stage(f"%x: f16[{rows}, {widths[0]}], %w: f16[{widths[1]}, {widths[0]}]", "%y = inner_product(%x, %w)")
    else:
        found = stage(f"%x: f16[{rows}, {widths[0]}]", "%y = softmax(%x, axis = 1)")
    assert store.settings_of(found.config) == winner.config
