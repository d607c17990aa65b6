"""Times work on the GPU."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from dnnc.errors import Error
from dnnc.runtime.devices import target_of

_Key = TypeVar("_Key")
Work = Callable[[], object]


def require_gpu(purpose: str) -> torch.device:
    if not torch.cuda.is_available():
        raise Error(f"{purpose} needs a GPU, and there is none")
    return torch.device("cuda", torch.cuda.current_device())


def medians_of_rounds(time: Callable[[Work], float], works: Mapping[_Key, Work], rounds: int) -> dict[_Key, float]:
    """All take turns, so that a clock that sinks as the GPU warms up favours none."""
    times = [{key: time(work) for key, work in works.items()} for _ in range(rounds)]
    return {key: statistics.median(one[key] for one in times) for key in works}


class Timer:
    """Each run starts with an L2 cache that was emptied by reading, which leaves it no dirty lines to write back.

    The reading also keeps the GPU busy while Python queues the work, so that only the GPU's time counts.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flush = torch.zeros(target_of(device).l2_bytes * 2, device=device)

    def microseconds(self, work: Work, runs: int = 21) -> float:
        """The median."""
        with torch.cuda.device(self._device):
            work()
            pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
            for start, stop in pairs:
                self._flush.sum()
                start.record()
                work()
                stop.record()
            pairs[-1][1].synchronize()
        return 1e3 * float(statistics.median(start.elapsed_time(stop) for start, stop in pairs))

    def copy_bandwidth(self) -> float:
        """Bytes read and written a microsecond, by a copy of 1 GiB: the roofline of a streaming kernel."""
        source = torch.randint(
            256, [min(1 << 30, torch.cuda.mem_get_info(self._device)[0] // 4)], dtype=torch.uint8, device=self._device
        )
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.microseconds(lambda: target.copy_(source))
