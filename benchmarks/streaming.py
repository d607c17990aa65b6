"""Times the streaming cases beside PyTorch eager, torch.compile and cuDNN. Exits 1 if a target is missed.

python benchmarks/streaming.py [SUBSTRING...] [--no-peers] [--json FILE]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from cases import CASES

import dnnc
from dnnc.api.reference import errors_against_float64
from dnnc.tuning.measure import Timer, medians_of_rounds, require_gpu

MEAN_TARGET, ROW_TARGET, PEER_MARGIN, MEMORY_TARGET = 0.90, 0.70, 1.03, 0.02
ROUNDS = 3


def require_right(function, tensors):
    (error,) = errors_against_float64(function, tensors, function(*tensors))
    assert error <= 1, f"{error:.3g} times the tolerance under {function.kernels}"


def peers_of(case, tensors, expected):
    """Each must give dnnc's result, to within the roundings that it adds."""
    torch.compiler.reset()
    peers = {
        "eager": case.pytorch,
        "compile": torch.compile(case.pytorch, mode="max-autotune-no-cudagraphs", dynamic=False),
    }
    peers |= {"cudnn": case.cudnn} if case.cudnn else {}
    for name, peer in peers.items():
        got = peer(*tensors)
        assert (got.dtype, got.stride()) == (expected.dtype, expected.stride()), f"{name} gives another type or layout"
        assert (got.float() - expected.float()).norm() <= 0.01 * expected.float().norm(), f"{name} gives other values"
    return peers


def launches_and_extra_bytes(call):
    """As the GPU sees them, so that clearing scratch memory counts."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = call()
        torch.cuda.synchronize()
    launches = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    return launches, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes


def measure(case, timer, bandwidth, with_peers):
    tensors, function = case.inputs(), dnnc.compile(case.module())
    require_right(function, tensors)
    untuned = timer.microseconds(partial(function, *tensors))
    with dnnc.tune():
        function(*tensors)
    require_right(function, case.inputs(seed=1))
    result = function(*tensors)
    contenders = {"dnnc": function} | (peers_of(case, tensors, result) if with_peers else {})
    times = medians_of_rounds(
        timer.microseconds, {name: partial(f, *tensors) for name, f in contenders.items()}, ROUNDS
    )
    moved, config = sum(tensor.nbytes for tensor in (*tensors, result)), function.kernels[0].config
    is_split = config.pieces > 1 or config.lag > 0
    row = {"case": case.name, "floor": moved / bandwidth, "untuned": untuned, **times, "config": str(config)}
    return row | {"bytes": moved, "split": is_split}, partial(function, *tensors)


def misses(rows):
    if (mean := statistics.geometric_mean(row["floor"] / row["dnnc"] for row in rows)) < MEAN_TARGET:
        yield f"the geometric mean is {mean:.1%} of the floor"
    for row in rows:
        if row["floor"] / row["dnnc"] < ROW_TARGET:
            yield f"{row['case']} is under {ROW_TARGET:.0%} of the floor"
        if row["dnnc"] > PEER_MARGIN * best_peer(row):
            yield f"{row['case']} is {row['dnnc'] / best_peer(row) - 1:.1%} behind its best peer"
        if not 1 <= row["launches"] <= 1 + row["split"] or row["extra"] >= MEMORY_TARGET:
            yield f"{row['case']} takes {row['launches']} launches and {row['extra']:.1%} extra memory"


def best_peer(row):
    return min(row.get(name, float("inf")) for name in ("eager", "compile", "cudnn"))


def print_table(rows):
    print("| case | floor | dnnc | of the floor | untuned | eager | compile | cuDNN | launches | extra memory |")
    print("| --- |" + " ---: |" * 9)
    for row in rows:
        others = (f"{row[name]:.1f}" if name in row else "" for name in ("untuned", "eager", "compile", "cudnn"))
        own = [row["case"], f"{row['floor']:.1f}", f"{row['dnnc']:.1f}", f"{row['floor'] / row['dnnc']:.0%}"]
        print(f"| {' | '.join([*own, *others, str(row['launches']), format(row['extra'], '.2%')])} |")
    times = {"dnnc": lambda row: row["dnnc"], "untuned": lambda row: row["untuned"]}
    for name, time in (times | {"the best peer": best_peer} if "eager" in rows[0] else times).items():
        print(f"{name}: {statistics.geometric_mean(row['floor'] / time(row) for row in rows):.1%} of the floor")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SUBSTRING", help="only the cases with one of these in their name")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    timer = Timer(require_gpu("this benchmark"))
    bandwidth, measured = timer.copy_bandwidth(), []
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {bandwidth / 1e6:.3f} TB/s")
    with tempfile.TemporaryDirectory() as os.environ["DNNC_CACHE_DIR"]:
        for case in (case for case in CASES if any(part in case.name for part in options.only or [""])):
            measured.append(measure(case, timer, bandwidth, not options.no_peers))
            print(measured[-1][0], file=sys.stderr)
        # The profiler slows later launches, so it comes after all the timing.
        for row, call in measured:
            row["launches"], extra = launches_and_extra_bytes(call)
            row["extra"] = extra / row["bytes"]
    rows = [row for row, _ in measured]
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))
    sys.exit("\n".join(f"missed: {miss}" for miss in misses(rows)) or None)


if __name__ == "__main__":
    main()
