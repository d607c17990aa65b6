"""Each driver against oneDNN's definition, written in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE

import dnnc
from dnnc.cli.sources import replayed
from dnnc.frontends.benchdnn import read_line


class Tensors(dict):
    __getattr__ = dict.__getitem__


def replay(line):
    """The parameters in float64, and the results as they are."""
    problem = replayed(*read_line(line).problems)
    tensors = problem.random_inputs(DEVICE)
    parameters = zip(problem.compiled.function.parameters, problem.compiled.with_bound(tensors), strict=True)
    given = Tensors({p.name.text: x.to(DEVICE, torch.double, copy=True).requires_grad_() for p, x in parameters})
    names = (name.text for name in problem.compiled.function.returns)
    return given, Tensors(zip(names, problem.call(tensors, DEVICE)(), strict=True))


def assert_close(got, expected):
    expected = expected.detach().to(got.device)
    if not got.is_floating_point():
        expected = expected.round().clamp(torch.iinfo(got.dtype).min, torch.iinfo(got.dtype).max)
    slack = max(1e-4, 2 * torch.finfo(got.dtype).eps) if got.is_floating_point() else 0
    torch.testing.assert_close(got.double(), expected, rtol=slack, atol=slack)


def channels(x, rank=4):
    return x.reshape(-1, *[1] * (rank - 2))


def padded(x, *sides, value=0):
    return F.pad(x, sides, value=value)


FORWARD = {
    "--conv ic3oc4ih5kh3ph1": lambda t: F.conv2d(t.src, t.wei, t.bia, padding=1),
    "--conv --dir=FWD_I g2ic4oc6_iw9ow4kw3sw2dw1": lambda t: F.conv1d(
        padded(t.src, 1, 1), t.wei.flatten(0, 1), stride=2, dilation=2, groups=2
    ),
    "--conv --dir=FWD_D --stag=abx ic2oc2_ih6oh3kh3sh2ph0_iw4kw1": lambda t: F.conv2d(
        padded(t.src, 0, 0, 0, 1), t.wei, stride=(2, 1)
    ),
    "--conv --dt=u8:s8:f32 --attr-scales=src:common:0.25+wei:per_oc+dst:common:2 --attr-zero-points=src:common:3"
    "+dst:common:-1 --attr-post-ops=sum:0.5:2+relu:0.1+mul:f32:per_oc g2ic4oc4ih4kh3ph1": lambda t: (
        F.leaky_relu(
            F.conv2d((t.src - 3) / 4, (t.wei * t.wei_scale).flatten(0, 1), t.bia, padding=1, groups=2)
            + 0.5 * (t.old_dst - 2),
            0.1,
        )
        * channels(t.post_op_2)
        / 2
        - 1
    ),
    "--deconv ic3oc2_ih4oh8kh3sh2ph1": lambda t: F.conv_transpose2d(t.src, t.wei.transpose(0, 1), t.bia, 2, 1, 1),
    "--ip --mb=3 --stag=axb ic3ih2oc5": lambda t: F.linear(t.src.flatten(1), t.wei.flatten(1), t.bia),
    "--matmul --bia-dt=f32 --bia_mask=5 --wtag=acb 2x3x4:1x4x5": lambda t: t.src @ t.wei + t.bia.view(2, 1, 5),
    "--matmul --runtime_dims_masks=3:1 --strides=9x1:1x7:11x2 3x4:4x5": lambda t: t.src @ t.wei,
    "--matmul --dt=f32:s8:f32 --attr-scales=wei:per_ocic:f16:4x1+src:1 --attr-zero-points=wei:per_oc:s8 3x8:8x6": (
        lambda t: t.src * t.src_scale @ ((t.wei - t.wei_zero_point) * t.wei_scale.repeat_interleave(4, 0))
    ),
    "--matmul --dt=s8:s8:s32 --attr-zero-points=wei:common:-1 3x8:8x6": lambda t: t.src @ (t.wei + 1),
    "--matmul --dt=f8_e4m3:f8_e5m2:bf16 --attr-scales=wei:per_oc:bf16+src:common:2 3x8:8x6": (
        lambda t: 2 * t.src @ t.wei * t.wei_scale
    ),
    "--eltwise --alg=soft_relu --alpha=-1 --inplace=true 3x5": lambda t: F.logsigmoid(t.src),
    "--eltwise --alg=clip_v2_dst --alpha=-20 --beta=3 --dt=s8 --dir=FWD_I 3x5": lambda t: t.src.clamp(-20, 3),
    "--binary --alg=GE --sdt=s8:u8 --ddt=u8 --attr-scales=src1:common:0.25 3x4x5:3x4": (
        lambda t: (t.src0 >= t.src1.view(3, 4, 1) / 4).double()
    ),
    "--binary --alg=select --attr-post-ops=prelu:per_oc+linear:2:1 3x4:1x4": lambda t: (
        2 * F.prelu(torch.where(t.src2 != 0, t.src0, t.src1), t.post_op_0.flatten()) + 1
    ),
    "--prelu --stag=axb:any 2x3x4:1x3": lambda t: F.prelu(t.src, t.wei.flatten()),
    "--reorder --sdt=s8 --ddt=u8 --dtag=axb --attr-scales=src:per_dim_1+dst:common:2 --runtime-dim-mask=63 "
    "--attr-zero-points=src:common:-1+dst:common:2 --attr-post-ops=sum:0.5 2x3x4": lambda t: (
        ((t.src + 1) * t.src_scale + 0.5 * (t.old_dst - 2)) / 2 + 2
    ),
    "--reorder --dtag=aBx4b --cross-engine=gpu2cpu 2x3x5": lambda t: padded(t.src.mT, 0, 1)[:, None],
    "--concat --sdt=s8 --attr-scales=msrc1:common:2.5 2x3:2x1": lambda t: torch.cat([t.src0, 2.5 * t.src1], 1),
    "--sum --sdt=f32:bf16:s8 --scales=1:2:0.5 3x4": lambda t: t.src0 + 2 * t.src1 + 0.5 * t.src2,
    "--shuffle --group=2 1x6x2": lambda t: t.src[:, [0, 2, 4, 1, 3, 5]],
    "--softmax --sdt=s8 --attr-scales=src:common:64+dst:common:0.5 3x5": lambda t: t.src.softmax(1) * 128,
    "--reduction --alg=norm_lp_sum --p=2 --eps=0.5 2x3x4:2x1x1": lambda t: (
        t.src.square().sum((1, 2), keepdim=True) + 0.5
    ).sqrt(),
    "--pool --alg=avg_np ic2ih5oh3kh3sh2": lambda t: F.avg_pool2d(t.src, 3, 2, 1, count_include_pad=False),
    "--pool ic2iw4ow4kw2pw2": lambda t: F.max_pool1d(padded(t.src, 2, -1, value=torch.finfo().min), 2, 1),
    "--resampling --alg=linear ic2ih3oh5": lambda t: F.interpolate(t.src, 5, mode="bilinear"),
    "--lrn ic6ih2_ls3alpha0.5k2": lambda t: F.local_response_norm(t.src, 3, 0.5, 0.75, 2),
    "--lrn mb3ic6alpha1": lambda t: F.local_response_norm(t.src[..., None], 5, 1)[..., 0],
    "--bnorm --flags=GCHA --dir=FWD_I ic3ih2eps0.5": lambda t: (
        (t.src - channels(t.mean)) / channels(t.variance + 0.5).sqrt() * channels(t.scale) + channels(t.shift) + t.src1
    ).relu(),
    "--gnorm --flags=G g2ic4iw3": lambda t: (
        (t.src.view(2, 2, 6) - t.mean[..., None]) / (t.variance[..., None] + 1 / 16).sqrt()
    ).view(2, 4, 3),
    "--lnorm --dt=f32:s8 --flags=CH --dir=FWD_I --attr-scales=src:common:8+dst:common:0.5 3x5": (
        lambda t: F.layer_norm(t.src, [5], t.scale, t.shift, 1 / 16) * 16
    ),
}


@pytest.mark.parametrize("line", FORWARD)
def test_forward(line):
    given, results = replay(line)
    assert list(results) == ["dst"]
    assert_close(results.dst, FORWARD[line](given))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.double, device=DEVICE, requires_grad=True)


BACKWARD = {
    "--conv --dir=BWD_D ic3oc4ih6oh3kh3sh2ph1": ({"src": (2, 3, 6, 6)}, lambda t: F.conv2d(t.src, t.wei, None, 2, 1)),
    "--conv --dir=BWD_WB --dt=bf16:f32:bf16 g2ic4oc6iw5kw3": (
        {"wei": (2, 3, 2, 3), "bia": (6,)},
        lambda t: F.conv1d(t.src, t.wei.flatten(0, 1), t.bia, groups=2),
    ),
    "--deconv --dir=BWD_W ic3oc2iw4kw3sw2": (
        {"wei": (2, 3, 3)},
        lambda t: F.conv_transpose1d(t.src, t.wei.transpose(0, 1), None, 2),
    ),
    "--ip --dir=BWD_D --dt=f64 ic5oc3": ({"src": (2, 5)}, lambda t: F.linear(t.src, t.wei)),
    "--eltwise --dir=BWD_D --alg=gelu_erf --inplace=true 3x5": ({}, lambda t: F.gelu(t.src)),
    "--eltwise --dir=BWD_D --alg=clip_v2 --alpha=-0.5 --beta=0.5 3x5": ({}, lambda t: t.src.clamp(-0.5, 0.5)),
    "--prelu --dir=BWD_DW 2x3x4:1x3x1": ({}, lambda t: F.prelu(t.src, t.wei.flatten())),
    "--shuffle --dir=BWD_D --group=2 1x6x2": ({"src": (1, 6, 2)}, FORWARD["--shuffle --group=2 1x6x2"]),
    "--pool --dir=BWD_D ic2ih5kh3sh2ph1": ({}, lambda t: F.max_pool2d(t.src, 3, 2, 1)),
    "--pool --dir=BWD_D --alg=avg_p ic2iw5kw3sw2pw1": ({"src": (2, 2, 5)}, lambda t: F.avg_pool1d(t.src, 3, 2, 1)),
    "--resampling --dir=BWD_D ic2iw3ow7": ({"src": (2, 2, 3)}, lambda t: F.interpolate(t.src, 7, mode="nearest-exact")),
    "--lrn --dir=BWD_D ic6ih2_ls3alpha0.5k2": ({}, FORWARD["--lrn ic6ih2_ls3alpha0.5k2"]),
}


@pytest.mark.parametrize("line", BACKWARD)
def test_backward(line):
    (unread, forward), (given, results) = BACKWARD[line], replay(line)
    assert given.keys().isdisjoint(unread)
    given |= {name: zeros(*shape) for name, shape in unread.items()}
    forward(given).backward(given.diff_dst)
    assert {f"diff_{name}" for name in unread} <= results.keys()
    for name, got in results.items():
        assert_close(got, given[name.removeprefix("diff_")].grad)


def call(line, **tensors):
    function = dnnc.compile(dnnc.benchdnn.parse(line))
    results = function.run([tensors[parameter.name.text].detach().float() for parameter in function.parameters])
    return Tensors(zip((name.text for name in function.function.returns), results, strict=True))


@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ("--eltwise --alg=elu_dst --alpha=2", lambda x: F.elu(x, 2)),
        ("--eltwise --alg=relu_dst --alpha=2", lambda x: F.leaky_relu(x, 2)),
        ("--eltwise --alg=clip_v2_dst --alpha=-0.5 --beta=0.5", lambda x: x.clamp(-0.5, 0.5)),
        ("--eltwise --alg=exp_dst", torch.exp),
        ("--eltwise --alg=logistic_dst", torch.sigmoid),
        ("--eltwise --alg=sqrt_dst", torch.sqrt),
        ("--eltwise --alg=tanh_dst", torch.tanh),
        ("--softmax", lambda x: x.softmax(1)),
        ("--softmax --alg=LOGSOFTMAX", lambda x: x.log_softmax(1)),
    ],
)
def test_backward_from_the_result(options, forward):
    x, dy = torch.randn(2, 3, 5, dtype=torch.double, device=DEVICE)
    y = forward(x := (x.abs() if forward is torch.sqrt else x).requires_grad_())
    assert_close(call(f"{options} --dir=BWD_D 3x5", dst=y, diff_dst=dy).diff_src, *torch.autograd.grad(y, x, dy))


NORMS = {
    "--bnorm --flags=CH ic4iw3": lambda t: F.batch_norm(t.src, None, None, t.scale, t.shift, True, eps=1 / 16),
    "--bnorm --flags=CA ic4iw3": lambda t: (
        F.batch_norm(t.src, None, None, t.scale, None, True, 0, 1 / 16) + t.src1
    ).relu(),
    "--gnorm --flags=CH --tag=axb g2ic4iw3": lambda t: F.group_norm(t.src, 2, t.scale, t.shift, 1 / 16),
    "--lnorm --flags=CH --stat_tag=ba 2x3x4": lambda t: F.layer_norm(t.src, [4], t.scale, t.shift, 1 / 16),
    "--lnorm --flags=CM 2x3x4": lambda t: F.rms_norm(t.src, [4], t.scale, 1 / 16),
}


@pytest.mark.parametrize("line", NORMS)
def test_a_norm_hands_its_statistics_to_its_backward_pass(line):
    given, results = replay(line)
    assert_close(results.dst, expected := NORMS[line](given))
    expected.backward(dy := torch.randn_like(expected))
    gradients = call(line.replace(" ", " --dir=BWD_DW ", 1), **given, **results, diff_dst=dy)
    assert gradients.keys() == {f"diff_{name}" for name in given}
    for name, x in given.items():
        assert_close(gradients[f"diff_{name}"], x.grad)


def test_given_statistics_get_no_gradient():
    t, results = replay("--lnorm --dir=BWD_D --flags=GC 3x4")
    assert list(results) == ["diff_src"]
    assert_close(results.diff_src, t.diff_dst * t.scale / (t.variance[:, None] + 1 / 16).sqrt())


def lstm(t, steps):
    h, c, ys = t.src_iter[0, 0], t.src_iter_c[0, 0], {}
    for step in steps:
        total = torch.einsum(
            "ni,igh->gnh", torch.cat([t.src_layer[step], h], 1), torch.cat([t.wei_layer, t.wei_iter], 2)[0, 0]
        )
        (i, f, g, o), peephole = total + t.bias[0, 0, :, None], t.wei_peephole[0, 0]
        c = (f + peephole[1] * c).sigmoid() * c + (i + peephole[0] * c).sigmoid() * g.tanh()
        h = ys[step] = (o + peephole[2] * c).sigmoid() * c.tanh() @ t.wei_proj[0, 0]
    return {
        "dst_layer": torch.stack([ys[step] for step in sorted(ys)]),
        "dst_iter": h[None, None],
        "dst_iter_c": c[None, None],
    }


LSTM = "--rnn --alg=VANILLA_LSTM --with-peephole=true --with-projection=true --direction=right2left"


@pytest.mark.parametrize(("sizes", "steps"), [("t2sic3slc4dhc5dic3", [1, 0]), ("sic6slc4dhc5dic3", [0])])
def test_lstm(sizes, steps):
    given, results = replay(f"{LSTM} --trivial-strides=false --tag=bac:abdec:abc {sizes}")
    assert (results.dst_layer.stride(), results.dst_iter.stride(2)) == ((7, 3, 1), 4)
    for name, expected in lstm(given, steps).items():
        assert_close(results[name], expected)


@pytest.mark.parametrize("flags", ["", "O"])
def test_lstm_backward_adds_to_the_gradients_of_weights_unless_told_not_to(flags):
    given, results = replay(f"{LSTM} --prop=BWD_DW --flags={flags} t2sic3slc4dhc5dic3")
    sum((y * given[f"diff_{name}"]).sum() for name, y in lstm(given, [1, 0]).items()).backward()
    assert (len(results), sum(name.startswith("old_") for name in given)) == (8, 0 if flags else 5)
    for name, got in results.items():
        assert_close(got, given[name.removeprefix("diff_")].grad + given.get(f"old_{name}", 0))


def test_a_quantized_layer_with_real_results():
    t, results = replay("--rnn --activation=TANH --cfg=f32u8f32f32 --scaling=per_oc --direction=sum sic4")
    x, h = (t.src_layer[0] - 128) / 64, (t.src_iter[0] * 64).round().clamp(-128, 127) / 64
    total = (x @ t.wei_layer[0, :, :, 0] + h @ t.wei_iter[0, :, :, 0]) * t.weight_scale + t.bias[0]
    codes = (total.tanh() * 64).round()
    assert_close(results.dst_iter[0], codes / 64)
    assert_close(results.dst_layer[0], codes.sum(0).clamp(max=-1) / 64)


def test_compensations_are_results():
    _, results = replay("--reorder --sdt=s8 --ddt=s8 --oflag=s8s8_comp:1+zp_comp:2 3x4")
    assert_close(results.s8s8_comp, -128 * results.dst.double().sum(1))
    assert_close(results.zp_comp, -results.dst.double().sum(0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = exp(%x)  %d = gradient([%y], [%x], [%z])", "'z' has no gradient"),
        ("%y = reduce(%x, sum, [0])  %d = gradient([%y], [%x], [%x])", "a cotangent of its shape"),
    ],
)
def test_mistakes_in_a_gradient(body, message):
    with pytest.raises(dnnc.Error, match=message):
        dnnc.parse(f"func @f(%x: f32[3], %z: f32[3]) {{ {body} return %d }}")
