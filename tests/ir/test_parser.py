import random

import pytest
from support import ROOT, program

import dnnc

EVERYTHING = """
// a comment
func @"odd name"(%"x.y": f32[B, 4]{ba} on cpu, %s: f32[],) {
  %a, = clip(%"x.y", alpha = -inf, beta = 1e-3,)
     |> softmax(axis = -1, inf_as_zero = true) |> reshape(shape = [B, 2, -1]) : f16[B, 2, 2]{aBc4b} on cuda:1
  %b = quantize(%a, %s, 3) : on cpu
  return %a, %b
}
"""


@pytest.mark.parametrize("text", [EVERYTHING, *(path.read_text() for path in sorted(ROOT.glob("examples/*.dnn")))])
def test_printing_parses_back(text):
    module = dnnc.parse(text)
    assert dnnc.parse(str(module)) == module
    assert str(dnnc.parse(str(module))) == str(module)


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "m.dnn"
    path.write_bytes(b"\xef\xbb\xbf" + EVERYTHING.replace("\n", "\r\n").replace("  ", "\t").encode())
    assert dnnc.load(path) == dnnc.parse(EVERYTHING)


def test_an_error_shows_its_place():
    with pytest.raises(dnnc.Error) as caught:
        dnnc.parse(program("%x: f32[4]", "%y = sofmax(%x, axis = 0)"), "m.dnn")
    assert str(caught.value).splitlines() == [
        "m.dnn:2:8: unknown op 'sofmax'; did you mean 'softmax'?",
        "    %y = sofmax(%x, axis = 0)",
        "         ^",
    ]


@pytest.mark.parametrize(
    ("body", "message", "culprit"),
    [
        ("%y = relu(%inptu)", "did you mean 'input'", "%inptu"),
        ("%y = relu(%input, alpah = 1)", "did you mean 'alpha'", "alpah"),
        ("%y = relu(%input) : fp16", "did you mean 'f16'", "fp16"),
        ("%y = relu(%input) : {nhw_c}", "did you mean 'nhwc'", "nhw_c"),
        ("%y = relu(%input) : on cpuu", "did you mean 'cpu'", "cpuu"),
        ("%y = reduce(%input, kind = maen, axes = [0])", "did you mean 'mean'", "maen"),
        ("%y = reshape(%input, shape = [Bach, 6])", "did you mean 'Batch'", "Bach"),
        ("%y = softmax(%input)", "softmax needs 'axis'", "softmax"),
        ("%y = softmax(%input, axis = 0.5)", "must be an integer, not 0.5", "axis"),
        ("%y = softmax(%input, axis = 0, axis = 1)", "twice", "axis = 1"),
        ("%y = relu(%input) |> softmax(axis = 2)", "axis 2 is out of range", "softmax"),
        ("%y = exp(%input, 2)", "too many arguments", "2"),
        ("%y, %z = exp(%input)", "has 1 result", "%z"),
        ("%input = exp(%input)", "defined twice", "%input"),
        ("%y = exp(%input) : f32[Batch, 5]", r"shape is \[Batch, 6\], not \[Batch, 5\]", "f32"),
        ("%y = exp(%input) : {nchw}", "has 4 dims, but the tensor has 2", "nchw"),
        ("%y = exp(%input) : f32[-1]", "a dim is a name or an integer", "-1"),
        ("%t = transpose(%input, order = [1, 0]) %y = add(%input, %t)", "do not broadcast", "add"),
        ("%y = slice(%input, axis = 1, stop = 5) : s4", "must be even", "s4"),
        ("%y = lrn(%input, size = 3, alpha = 1, beta = 1, k = 1)", "3 to 5 dims", "lrn"),
        ("%y = reduce(%input, kind = sum, axes = [1, -1])", "twice", "reduce"),
        ("%y = broadcast(%input, shape = [9999999, 9999999, Batch, 6])", "at most 2", "broadcast"),
        ("%y = scan(@f, state = [%input], steps = 1)", "may not recur", "@f"),
        ("%y = exp(%input", "unexpected 'return'; expected", "return"),
        ("%y = exp(%input) ;", "unexpected ';'", ";"),
    ],
)
def test_mistakes(body, message, culprit):
    with pytest.raises(dnnc.Error, match=message) as caught:
        dnnc.parse(program("%input: f32[Batch, 6]", body))
    place = caught.value.location
    assert place.text[place.column - 1 :].startswith(culprit)


@pytest.mark.parametrize("text", ["", "func", "func @f(%x: f32) { return %x }", program("%y: f32[]", "") * 2])
def test_broken_modules(text):
    with pytest.raises(dnnc.Error, match=r"<string>:\d+:\d+"):
        dnnc.parse(text)


def test_mutated_programs_give_a_module_or_an_error():
    rng, parsed, errors = random.Random(0), 0, []
    texts = [EVERYTHING, *(path.read_text() for path in sorted(ROOT.glob("examples/*.dnn")))]
    words = [word for text in texts for word in text.replace("(", " ( ").replace(",", " , ").split()]
    words += ["0", "-1", "nan", "1e999", "9" * 30, "[]", "true"]
    for _ in range(3000):
        pieces = rng.choice(texts).replace("(", " ( ").replace(",", " , ").replace(")", " ) ").split(" ")
        pieces[rng.randrange(len(pieces))] = rng.choice(words)
        try:
            parsed += len(dnnc.parse(" ".join(pieces))) > 0
        except dnnc.Error as error:
            errors.append(error)
    assert [error for error in errors if error.location is None] == []
    assert parsed > 100
