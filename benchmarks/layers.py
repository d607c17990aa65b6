"""Times pooling, resampling, depthwise convolution and the norms, forward and backward, beside PyTorch.

The floor is the least bytes over a copy's bandwidth. Exits 1 if a target is missed.
"""

import statistics

import norm_cases
import window_cases
from harness import Contest, compiled_peer, print_header, print_row, run_cases, timer

MEAN_TARGET, PEER_MARGIN = 0.85, 1.03


def least_bytes(function, tensors):
    """Forward and backward. Only pooling and resampling take a single tensor, and their gradients need not read it."""
    inputs, result = sum(x.nbytes for x in tensors), function(*tensors).nbytes
    gradients = sum(x.nbytes for x in tensors if x.is_floating_point())
    return inputs + result, result + gradients + (inputs if len(tensors) > 1 else 0)


def measure(options, case):
    make, ours, theirs = case
    contest = Contest(make, {"dnnc": ours, "eager": theirs, "compile": compiled_peer(theirs, options)})
    contest.compile()
    yield
    bandwidth, (forward, backward) = timer().copy_bandwidth(), least_bytes(ours, make())
    yield {
        "forward": {"floor": forward / bandwidth} | contest.microseconds(False, options.tune),
        "backward": {"floor": backward / bandwidth} | contest.microseconds(True, options.tune),
    }


def report(results):
    print_header("case", "floor", "dnnc", "of the floor", "eager", "compile", "over the best peer")
    shares = []
    for name, passes in results:
        for direction, times in passes.items():
            floor, ours, *peers = (times[key] for key in ("floor", "dnnc", "eager", "compile"))
            shares.append(floor / ours)
            print_row(f"{name}, {direction}", floor, ours, f"{floor / ours:.0%}", *peers, f"{min(peers) / ours:.2f}x")
            if ours > PEER_MARGIN * min(peers):
                yield f"{name}, {direction}, is {ours / min(peers) - 1:.1%} behind its best peer"
    if shares:
        print(f"\nThe geometric mean is {(mean := statistics.geometric_mean(shares)):.1%} of the floor.")
        if mean < MEAN_TARGET:
            yield f"the geometric mean is under {MEAN_TARGET:.0%} of the floor"


if __name__ == "__main__":
    run_cases(__doc__, {name: case for name, *case in (*window_cases.CASES, *norm_cases.CASES)}, measure, report)
