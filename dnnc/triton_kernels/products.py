"""What goes on around `tl.dot`."""

import triton
import triton.language as tl


@triton.jit
def awaited(total):
    """The same value, at no instruction's cost; but Triton waits for a product that is read in its loop.

    Otherwise a step may overwrite the registers that hold a computed factor while the last step still reads them:
    https://github.com/triton-lang/triton/issues/9433
    """
    return tl.fma(total, 1.0, tl.full([], 0.0, tl.float32) * -1.0)


@triton.jit
def as_if_loaded(x):
    """The same f64. Triton lays a factor out for the narrowest load behind it, and then fails to multiply it."""
    return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [x], tl.float64, is_pure=False, pack=1)


@triton.jit
def opaque(count):
    """The same number, since grids have one dim. The assembler takes seconds to unroll a short loop of products."""
    return count * tl.num_programs(1)


@triton.constexpr_function
def _shrinking(count):
    """The factors' common bits are those of 1 only if all are 1. In a tree, the assembler merges equal factors."""
    tree = [f"mov.b32 t{count + at}, ${2 * count + at};" for at in range(count)]
    tree += [f"and.b32 t{at}, t{2 * at}, t{2 * at + 1};" for at in range(count - 1, 0, -1)]
    test = "setp.ne.b32 p, t1, 0x3F800000; vote.sync.any.pred p, p, -1; @!p bra.uni SAME;"
    products = [f"mul.rn.f32 ${at}, ${at}, ${2 * count + at};" for at in range(count)]
    return " ".join([f"{{ .reg .pred p; .reg .b32 t<{2 * count}>;", *tree, test, *products, "SAME: }"])


@triton.constexpr_function
def _in_place(count):
    return ",".join(["=r"] * count + [str(at) for at in range(count)] + ["r"] * count)


@triton.jit
def shrink_rows(total, factors, count: tl.constexpr):
    """By factors from 0 to 1, which are mostly 1. A warp with no other skips it. A thread has `count` elements."""
    operands = [total, factors[:, None]]
    return tl.inline_asm_elementwise(_shrinking(count), _in_place(count), operands, tl.float32, True, count)


@triton.jit
def load_from_word(pointer, mask, place: tl.constexpr):
    """The narrow element that lies `place` after `pointer`, which is at the start of a 32-bit word."""
    dtype: tl.constexpr = pointer.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    word = tl.load(tl.cast(pointer, tl.pointer_type(tl.int32)), mask)
    return tl.cast(tl.cast(word >> (bits * place), tl.int8 if bits == 8 else tl.int16), dtype, bitcast=True)


@triton.jit
def interleave(even, odd, axis: tl.constexpr):
    """Of tiles with one or two axes."""
    pairs = tl.join(even, odd)
    if axis == len(even.shape) - 1:
        tile = tl.reshape(pairs, even.shape[:-1] + (2 * even.shape[-1],))
    else:
        tile = tl.reshape(tl.permute(pairs, (0, 2, 1)), (2 * even.shape[0], even.shape[1]))
    return tile


@triton.jit
def dequantize_half(code, offset, scale):
    """`(1024 + code - offset) * scale` in f16. A code of ten bits needs no conversion to be the last bits of 1024."""
    return (tl.cast(tl.cast(code | 0x6400, tl.int16), tl.float16, bitcast=True) - offset) * scale
