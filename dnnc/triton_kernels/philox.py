"""Random numbers that are a function of their position, so that any kernel can draw the same ones again."""

import triton
import triton.language as tl


@triton.jit
def uniform(seed, position, step, stream):
    """In [0, 1), from the top 24 bits of Philox 4x32-10's first word. `tl.philox` would take each product twice."""
    a, b = _words(tl.cast(position, tl.int64))
    c, d = tl.cast(step, tl.uint32), tl.cast(stream, tl.uint32)
    first_key, second_key = _words(tl.cast(seed, tl.int64))
    for _ in tl.static_range(10):
        a_low, a_high = _words(a.to(tl.uint64) * 0xD2511F53)
        c_low, c_high = _words(c.to(tl.uint64) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ first_key, c_low, a_high ^ d ^ second_key, a_low
        first_key, second_key = first_key + 0x9E3779B9, second_key + 0xBB67AE85
    return (a >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _words(x):
    return x.to(tl.uint32), (x >> 32).to(tl.uint32)
