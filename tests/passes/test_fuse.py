import pytest
from support import check, compiled

from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable

LRN = "size = 3, alpha = 0.5, beta = 0.75, k = 1"


@pytest.mark.parametrize(
    ("body", "results", "kernels"),
    [
        ("%z = mul(%x, 0.1) |> add(%row) %y = softmax(%z, axis = -1) |> quantize(0.01) : u8", "%y", 1),
        ("%y = softmax(%x, axis = -1) |> quantize(0.1) : u4", "%y", 1),
        ("%y = softmax(%x, axis = 1) : {aBc4b}", "%y", 1),
        ("%y = softmax(%x, axis = 1) |> log_softmax(axis = 1)", "%y", 1),
        ("%y = softmax(%x, axis = 1) |> softmax(axis = 2)", "%y", 2),
        ("%y = reduce(%x, kind = max, axes = [1, 2]) |> add(%row)", "%y", 1),
        ("%a = reduce(%x, kind = min, axes = [0]) %b = reduce(%x, kind = max, axes = [0])", "%a, %b", 1),
        ("%a = exp(%x) : f16 %b = sin(%x) : {cba}", "%a, %b, %a, %x", 1),
        (f"%g = gelu_erf(%x) %y = lrn(%g, {LRN}) |> add(%g)", "%y", 1),
        (f"%y = lrn_backward(%x, %x, {LRN})", "%y", 1),
        (
            """%h = add(%x, %row)
            %rms = square(%h) |> reduce(kind = mean, axes = [-1]) |> sqrt()
            %normed = div(%h, %rms)
            %scale = abs(%normed) |> reduce(kind = max, axes = [-1]) |> div(448)
            %q = quantize(%normed, %scale) : f8_e4m3""",
            "%q, %scale, %h",
            1,
        ),
    ],
)
def test_kernel_counts(body, results, kernels):
    function = compiled("%x: f32[B, 6, 10], %row: f32[10]", body, results)
    check(function, B=3)
    assert len(function.kernels) == kernels


@pytest.mark.parametrize(
    ("body", "results", "reasons"),
    [
        ("%y = exp(%x) |> softmax(axis = 1)", "%y", []),
        ("%y = softmax(%x, axis = 0) |> softmax(axis = 1)", "%y", ["reduce : f32[1, 8] in @f: a reduction joins"]),
        ("%y = matmul(%x, %x) |> softmax(axis = 1)", "%y", ["a product joins"]),
        ("%h = matmul(%x, %x) |> exp() %y = softmax(%h, axis = 1)", "%y", ["%h = exp : f32[8, 8] in @f: it ends"]),
        ("%h = matmul(%x, %x) %y = matmul(%h, %x)", "%y", ["reads it whole"]),
        ("%h = exp(%x) %y = slice(%h, axis = 0, start = 0, stop = 2)", "%y, %h", ["do not visit each element"]),
    ],
)
def test_verbose_says_why_a_fusion_was_refused(body, results, reasons, monkeypatch, capsys):
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    check(compiled("%x: f32[8, 8]", body, results))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("dnnc: unfused")]
    assert all(reason in line for reason, line in zip(reasons, lines, strict=True)), lines


def test_a_chain_of_any_length_is_one_kernel():
    function = compiled("%x: f32[4, 8]", "%y = softmax(%x, axis = 1)" + " |> add(0.25) |> sin()" * 750)
    check(function)
    assert len(function.kernels) == 1


def test_shared_work_is_not_repeated_without_bound():
    step = "%v{1} = transpose(%v{0}, order = [1, 0]) |> softmax(axis = 0) |> add(%v{0})"
    function = compiled("%v0: f32[5, 5]", "\n".join(step.format(n, n + 1) for n in range(60)), "%v60")
    check(function)
    assert sum(kernel.source.count("\n") for kernel in function.kernels) < 60 * 100


def test_a_costly_narrow_value_is_stored_narrow():
    body = f"%a = tanh(%x){' |> sin()' * 40}  %b = reduce(%a, kind = sum, axes = [0])  %c = softmax(%a, axis = 1)"
    groups = Executable(expand(compiled("%x: bf16[8, 64]", body, "%b, %c").function, {})).groups
    assert {write.node.dtype.name for group in groups for write in group.writes} == {"bf16"}
