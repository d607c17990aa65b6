"""Between a tuple of tiles and one tile with a last axis, which a thread loads or stores in one instruction."""

import triton
import triton.language as tl


@triton.jit
def unstack(tile):
    """The slices of the last axis, whose size is a power of two."""
    width: tl.constexpr = tile.shape[-1]
    if width == 2:
        parts = tl.split(tile)
    else:
        even, odd = tl.split(tl.reshape(tile, tile.shape[:-1] + (width // 2, 2)))
        evens, odds = unstack(even), unstack(odd)
        parts = ()
        for i in tl.static_range(width // 2):
            parts += (evens[i], odds[i])
    return parts


@triton.jit
def stack(parts):
    width: tl.constexpr = len(parts)
    if width == 2:
        tile = tl.join(parts[0], parts[1])
    else:
        evens, odds = (), ()
        for i in tl.static_range(width // 2):
            evens += (parts[2 * i],)
            odds += (parts[2 * i + 1],)
        tile = tl.reshape(tl.join(stack(evens), stack(odds)), parts[0].shape + (width,))
    return tile
