"""Blocks that hand results to later ones, through counters in zeroed memory."""

import triton
import triton.language as tl

from dnnc.triton_kernels.exchange import count_poll


@triton.jit
def arrive(counter):
    """Whoever sees this arrival sees all that the block stored before."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def await_arrivals(counter, arrivals):
    polls = 0
    while tl.atomic_add(counter, 0, sem="acquire") < arrivals:
        polls = count_poll(polls)
    tl.debug_barrier()
