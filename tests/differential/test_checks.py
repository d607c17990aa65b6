"""The checks themselves fail when they should."""

import pytest
import torch
from differential.envelope import Noisy, assert_among
from differential.memory import Memory
from plant_faults import FAULTS
from support import DEVICE, INF, ROOT, compiled, inputs_for


@pytest.mark.parametrize(
    ("body", "spoil"),
    [
        ("%y = exp(%x)", lambda y: y[7].mul_(1.0001)),
        ("%y = exp(%x)", lambda y: y[7].fill_(INF)),
        ("%y = abs(%x)", lambda y: y[7].mul_(1 + 2**-23)),
        ("%y = mul(%x, 0)", lambda y: y[7].neg_()),
        ("%y = exp(%x) : f16", lambda y: y.view(torch.int16)[7].add_(1)),
        ("%y = quantize(%x, 0.1) : s8", lambda y: y[7].add_(1)),
        ("%z = exp(%x) : bf16  %y = softmax(%z, axis = 0) : f32", lambda y: y[7].mul_(1.01)),
    ],
)
def test_one_wrong_element_fails(body, spoil):
    function = compiled("%x: f32[5000]", body)
    y, (graph, _) = function(*(tensors := inputs_for(function))), function.specialize(tensors, {})
    assert_among(lambda run: Noisy({}, run)(graph, tensors), [y], "result")
    spoil(y)
    with pytest.raises(AssertionError, match="1 of 5000 are wrong"):
        assert_among(lambda run: Noisy({}, run)(graph, tensors), [y], "result")


@pytest.mark.parametrize("at", [-1, 2, 5])
def test_a_write_before_a_tensor_or_in_a_gap_or_after_it_fails(at):
    memory = Memory(DEVICE)
    tensor = memory.empty([2, 2], [3, 1], torch.float16).zero_()
    memory.assert_untouched()
    tensor.as_strided([], [], tensor.storage_offset() + at).zero_()
    with pytest.raises(AssertionError, match="wrote outside"):
        memory.assert_untouched()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_can_still_be_planted(name):
    file, right, _ = FAULTS[name]
    assert (ROOT / "dnnc" / file).read_text().count(right) == 1
