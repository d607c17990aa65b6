"""The hazards that any kernel could have, in every form of every schedule."""

import pytest
import torch
from hazards.forms import BATCH, FORMS, assert_planned_wide
from support import NAN, assert_same, check, inputs_for

from dnnc.api.reference import errors_against_float64
from dnnc.lowering import schedules
from dnnc.runtime.buffers import dim_order


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture
def taken(form, choose):
    return form.forced(choose)


@pytest.fixture
def function(form, taken):
    return form.compiled()


def results(function, *tensors, out=None):
    return list(function.run(tensors, out or ()))


def assert_right(function, tensors, found):
    assert max(errors_against_float64(function, tensors, found)) <= 1


def test_no_schedule_is_left_out():
    assert {form.schedule for form in FORMS.values()} > set(schedules._BUILDERS)


@pytest.mark.gpu
def test_launches(function, taken, monkeypatch):
    """For compute-sanitizer, which sees an overrun only where each buffer has an allocation of its own."""
    monkeypatch.setattr("dnnc.runtime.launch._MOST_POOLED_BYTES", -1)
    check(function, B=BATCH)
    assert taken


@pytest.mark.every_hazard
def test_each_input_as_out(function, taken):
    tensors = inputs_for(function, B=BATCH)
    expected = results(function, *tensors)
    assert_right(function, tensors, expected)
    for which, y in enumerate(expected):
        for at, x in enumerate(tensors):
            if x.nbytes >= y.nbytes:
                given = [x.clone() for x in tensors]
                memory = given[at].permute(dim_order(x)).view(-1).view(torch.uint8)[: y.nbytes].view(y.dtype)
                out = [None] * len(expected)
                out[which] = memory.as_strided(y.shape, y.stride())
                for got, wanted in zip(results(function, *given, out=out), expected, strict=True):
                    assert_same(got, wanted)
    assert taken


@pytest.mark.every_hazard
def test_nan_reaches_just_what_depends_on_it(function, taken):
    for at in range(len(function.parameters)):
        tensors = inputs_for(function, B=BATCH)
        if tensors[at].is_floating_point():
            tensors[at][tuple(n // 2 for n in tensors[at].shape)] = NAN
            check(function, *tensors)
    assert taken


@pytest.mark.every_hazard
def test_results_repeat(function, taken):
    tensors = inputs_for(function, B=BATCH)
    assert all(map(torch.equal, results(function, *tensors), results(function, *tensors)))
    assert taken


def shifted(x):
    """One element past an aligned address, between values that would spoil any result."""
    memory = x.new_full([x.numel() + 2], NAN if x.is_floating_point() else 127)
    return memory.as_strided(x.shape, x.stride(), 1).copy_(x)


@pytest.mark.every_hazard
def test_alignment_is_not_assumed(function):
    tensors = inputs_for(function, B=BATCH)
    outs = [shifted(y.fill_(0)) for y in results(function, *tensors)]
    assert_right(function, tensors, results(function, *map(shifted, tensors), out=outs))
    assert all(y._base[[0, -1]].isnan().all() for y in outs)


@pytest.mark.every_hazard
def test_an_empty_batch(function):
    check(function, B=0)


def far_apart(x, file):
    """Its rows lie 2^30 elements apart. On a CPU, only the pages that hold them take memory."""
    size = 2**30 * (len(x) - 1) + x[0].numel()
    memory = torch.from_file(str(file), True, size, dtype=x.dtype) if x.is_cpu else x.new_empty(size)
    return memory.as_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)


@pytest.mark.every_hazard
def test_offsets_past_32_bits(function, tmp_path):
    x, *others = tensors = inputs_for(function, B=BATCH)
    y, *rest = results(function, *tensors)
    out = [far_apart(y.fill_(NAN), tmp_path / "y") if len(y) == BATCH else None, *rest]
    assert_right(function, tensors, results(function, far_apart(x, tmp_path / "x"), *others, out=out))


@pytest.mark.every_hazard
def test_indices_of_64_bits(function, taken, monkeypatch):
    monkeypatch.setattr("dnnc.lowering.builder._NARROW_LIMIT", 0)
    check(function, B=BATCH)
    assert all(kernel.compile().asm["cubin"] for kernel in function.kernels)
    assert taken


@pytest.mark.every_hazard
def test_more_than_four_billion_elements(function, monkeypatch):
    """A form that would gain nothing at this size gives way to another."""
    assert_planned_wide(monkeypatch, function, 2**32 // inputs_for(function, B=1)[0].numel() + 1)
