import pytest

import dnnc
from dnnc.frontends.benchdnn import Invalid, read_batch, read_line, read_log, translate
from dnnc.ir.printer import print_type


def stated(reading):
    return list(map(str, reading.problems))


def types(line):
    function = dnnc.benchdnn.parse(line).entry
    named = [(p.name, p.type) for p in function.parameters] + [(s.results[0], s.type) for s in function.statements]
    return {name.text: print_type(declared) for name, declared in named}


def test_lists_multiply_and_hold_until_they_are_reset():
    assert stated(read_line("./benchdnn --eltwise --dt=f32,s8 --alg=,abs 2x3 --dt=u8 4 --reset 5")) == [
        "--eltwise --dt=f32 2x3",
        "--eltwise --dt=f32 --alg=abs 2x3",
        "--eltwise --dt=s8 2x3",
        "--eltwise --dt=s8 --alg=abs 2x3",
        "--eltwise --dt=u8 4",
        "--eltwise --dt=u8 --alg=abs 4",
        "--eltwise 5",
    ]


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_nested_batches_share_their_options(tmp_path, start, newline):
    (tmp_path / "shapes").write_text('2x3_n"a#1" # 9x9\n4x5_n"b"\n--tag=ba')
    text = "--match=.*a#.*\n--alg=abs, \\\n   exp,\\\n  log # all\n--batch=shapes\n"
    text += "--match= --alg=relu 6x7 \\\n 8x9 --sum 1"
    (tmp_path / "top").write_text(start + text, newline=newline)
    reading = read_line(f"--eltwise --batch={tmp_path / 'top'}")
    assert stated(reading) == [
        *(f'--eltwise --alg={name} 2x3_n"a#1"' for name in ("abs", "exp", "log")),
        *(f"--eltwise --alg=relu --tag=ba {sizes}" for sizes in ("6x7", "8x9")),
        "--sum 1",
    ]
    assert str(reading.problems[0].location) == f"{tmp_path / 'shapes'}:1:1"


def test_a_batch_that_includes_itself(tmp_path):
    (tmp_path / "loop").write_text("--batch=loop")
    with pytest.raises(dnnc.Error, match="may include itself"):
        read_batch("--batch=loop", tmp_path / "loop", "conv")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--conv --mb=7 mb1ic3oc4ih8kh3", {"src": "f32[7, 3, 8, 8]{acdb}", "dst": "f32[7, 4, 6, 6]{acdb}"}),
        ("--conv --dt=bf16 --wtag=xcab g2ic4oc6id5kd1", {"wei": "bf16[2, 3, 2, 1, 1, 1]{defcab}", "bia": "f32[6]"}),
        ("--reorder --stag=ABx4a2b --dtag=nhwc 5x6x7x8", {"src": "f32[5, 6, 7, 8]{ABcd4a2b}"}),
        ("--eltwise --tag=aBx16b 5", {"src": "f32[5]"}),
        ("--softmax --stag=aBx8b 2x3x4", {"dst": "f32[2, 3, 4]{aBc8b}"}),
        ("--matmul --runtime_dims_masks=2:0 3x4:4x5", {"src": "f32[3, K]{ab}", "wei": "f32[K, 5]{ab}"}),
        ("--matmul --strides=:1x9: 3x4:4x5", {"wei": "f32[4, 5]{ba}"}),
        ("--reorder --cross-engine=cpu2gpu 3", {"src": "f32[3] on cpu", "dst": "f32[3]"}),
        ("--rnn --alg=LBR_GRU --cfg=bf16f32 --l=2 --direction=concat sic4", {"bias": "f32[2, 2, 4, 4]{abcd}"}),
    ],
)
def test_types(line, expected):
    assert expected.items() <= types(line).items()


def test_a_module_parses_back_and_binds_the_values_that_were_given():
    module = dnnc.benchdnn.parse("--dt=u8:s8:s8 --attr-scales=src:common:0.25+wei:per_oc 3x4:4x5", driver="matmul")
    assert dnnc.parse(str(module)) == module
    assert {name: x.item() for name, x in module.weights.items()} == {"src_scale": 0.25}
    assert [p.name.text for p in dnnc.compile(module).parameters] == ["src", "wei", "wei_scale"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--conv --alg=wino ic3oc4ih8kh3", "cannot honour --alg=wino"),
        ("--conv --dir=BWD_D --attr-post-ops=relu ic3oc4ih8kh3", "cannot honour --attr-post-ops=relu"),
        ("--conv --attr-post-ops=dw:k3s1p1 ic3oc4ih8kh1", "cannot honour the post-op 'dw'"),
        ("--conv --colour=red ic3oc4ih8kh3", "cannot honour --colour=red"),
        ("--conv ic3oc4ih8", "lacks kh"),
        ("--conv ic3oc4ih8kh3zz1", "unknown size 'zz'"),
        ("--conv g2ic3oc4ih8kh3", "g2 must divide"),
        ("--matmul --attr-dropout=0.5 3x4:4x5", "cannot honour --attr-dropout=0.5"),
        ("--matmul --attr-rounding-mode=dst:stochastic 3x4:4x5", "cannot honour --attr-rounding-mode"),
        ("--matmul --attr-acc-mode=f16 3x4:4x5", "cannot honour --attr-acc-mode=f16"),
        ("--matmul --dt=f4_e2m1 3x4:4x5", "f4_e2m1"),
        ("--matmul --attr-scales=wei:mx:e8m0:32x1 3x4:4x5", "policy 'mx'"),
        ("--matmul --stag=ab}) 3x4:4x5", "unknown layout"),
        ("--matmul 3x4:5x5", "cannot multiply"),
        ("--softmax --attr-scales=wei:common:2 3x4", "cannot honour wei:common:2"),
        ("--softmax --attr-zero-points=src:common:2 3x4", "cannot honour --attr-zero-points"),
        ("--softmax --dir=BWD_W 3x4", "no such direction"),
        ("--bnorm --flags=GX ic3", "cannot honour 'X'"),
        ("--rnn --skip-nonlinear=true sic4", "cannot honour --skip-nonlinear=true"),
        ("--brgemm 3x4:4x5", "driver 'brgemm'"),
        ("--eltwise --match=( 3", "not a regular expression"),
        ("--eltwise --dt=f32,f16 3", "this states 2"),
        ("3x4", "no driver is named"),
    ],
)
def test_what_cannot_be_honoured_is_named(line, message):
    with pytest.raises(dnnc.Error) as caught:
        dnnc.benchdnn.parse(line)
    assert message in caught.value.message


@pytest.mark.parametrize("line", ["--rnn --alg=VANILLA_GRU sic4dhc5", "--softmax --inplace=true --ddt=f16 3x4"])
def test_what_benchdnn_skips_is_invalid(line):
    with pytest.raises(Invalid):
        dnnc.benchdnn.parse(line)


def test_options_of_the_harness_are_named():
    with pytest.warns(UserWarning, match="--mode steers"):
        dnnc.benchdnn.parse("--mode=P --engine=gpu --eltwise 3")


@pytest.mark.parametrize(
    ("start", "colon"),
    [
        ("onednn_verbose,v1,primitive,exec", ":"),
        ("[app] onednn_verbose,1712.5,primitive,exec", "_"),
        ("dnnl_verbose,exec", "_"),
    ],
)
def test_a_line_of_a_log(start, colon):
    tensors = "src u8::blocked:ab:9x1:f0|wei s8:ap:blocked:BA16a64b4a::f8:zpm2|"
    tensors += "bia f16::blocked:ab::f0_mask1|dst f8_e5m2::blocked:ba::f0"
    attributes = "attr-scales:src0:0:f32+wei:2:bf16 attr-post-ops:eltwise_clip:0:6+binary_add:s8:3:ab"
    line = f"{start},cpu,matmul,jit,undef,{tensors.replace(' ', colon).replace('|', ' ')},{attributes},,3x4:4x5,0.01"
    expected = {"src": "u8[3, 4]{ab}", "wei": "s8[4, 5]{ab}", "bia": "f16[3, 1]{ab}", "dst": "f8_e5m2[3, 5]{ba}"}
    expected |= {"src_scale": "f32[]", "wei_scale": "bf16[1, 5]{ab}", "post_op_1": "s8[3, 5]{ab}"}
    assert expected.items() <= types(line).items()
    (problem,) = read_log(f"{line}\nloss 0.3\n{line}5\n", "log").problems
    assert (problem.calls, translate(problem).strides) == (2, {"src": [9, 1]})
