"""A clean file of each kind."""

from dnnc.tuning.winners import Winner, to_json

PROGRAM = """// two functions
func @cell(%x: f32[B, 4], %h: f32[B, 4]) {
  %y = add(%x, %h) |> tanh()  // the state
  return %y
}
func @main(%"x s": f32[T, B, 4]{bac} on cpu, %h: f32[B, 4]) {
  %all, %last = scan(@cell, inputs = [%"x s"], state = [%h])
  %y = reshape(%last, shape = [(B * 2), -1]) |> mul(1e-3) : f16{aB2b}
  return %y, %all
}
"""

BATCH = """# two drivers
--conv --dt=f32,bf16 \\
  --attr-post-ops=sum+relu
mb2ic4oc4ih5kh3ph1n"first"
--eltwise --alg=abs,\\
  exp 2x3  # both
"""

LOG = """onednn_verbose,v1,info,oneDNN v3.7
step 1
onednn_verbose,v1,primitive,exec,cpu,reorder,jit,undef,src:f32::blocked:abc::f0 dst:s8::blocked:acb::f0,,,2x3x4,0.01
onednn_verbose,v1,primitive,exec,cpu,convolution,jit,forward_training,src:f32:a:blocked:acdb::f0 \
wei:f32:a:blocked:Acdb8a::f0 bia:f32::blocked:a::f0 dst:f32::blocked:acdb::f0,attr-post-ops:eltwise_relu,\
alg:convolution_direct,mb2_ic4oc8_ih5oh5kh3sh1dh0ph1_iw5ow5kw3sw1dw0pw1,0.2
onednn_verbose,v1,primitive,exec,cpu,matmul,gemm,undef,src:f32::blocked:ab:8x1:f0 wei:f32::blocked:ba::f0 \
bia:f32::blocked:ab::f0_mask2 dst:f32::blocked:ab::f0,attr-scales:src:0:f32,,2x3:3x4,0.02
"""

EXPORT = to_json(Winner("H100", "f", {"lanes": [8, 256], "schedule": "row"}, 2.5, digit * 64) for digit in "ab")
