"""What the benchmarks share."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from functools import cache, partial

import torch
from torch._functorch import config as functorch_config

import dnnc
from dnnc.tuning.measure import Timer, medians_of_rounds, require_gpu

ROUNDS, RUNS = 3, 11
HEAD_START_CYCLES = 2 * 10**7


def microseconds(work):
    """A call's share of a run of calls, by the host's clock: so Python's time counts wherever the GPU waits for it."""

    def run(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    run(1)
    calls = max(round(0.02 / run(1)), 1)
    return 1e6 * statistics.median(run(calls) for _ in range(3))


def in_a_graph(work):
    with torch.no_grad():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
    return graph.replay


def training(forward, leaves, cotangent):
    return lambda: torch.autograd.grad(forward(), leaves, cotangent)


def in_turns(work, jobs):
    """Gives each job with its result, or with None if it failed. Call it before anything uses the GPU.

    Each job has a process, in which `work(job)` yields twice. All compile at once, up to the first yield. Then each
    has the machine to itself, and yields its result.
    """
    context, ends = multiprocessing.get_context("fork"), []
    for job in jobs:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(work(job), theirs), daemon=True).start()
        theirs.close()
        ends.append(ours)
    are_ready = [_received(end) for end in ends]
    for job, end, is_ready in zip(jobs, ends, are_ready, strict=True):
        if is_ready:
            end.send("go")
        yield job, _received(end)


def _serve(stages, end):
    torch.set_num_threads(1)
    next(stages)
    torch.cuda.empty_cache()
    end.send("ready")
    end.recv()
    end.send(next(stages))


def _received(end):
    try:
        return end.recv()
    except EOFError:
        return None


class Contest:
    """Functions that give the same result for the tensors of `make()`. The one named "dnnc" is ours."""

    def __init__(self, make, functions, first_leaf=0):
        """A backward pass gives the gradients of the float tensors from `first_leaf` on."""
        self.make, self.functions, self.first_leaf = make, functions, first_leaf

    def work(self, name, tensors, backward):
        """One pass, as a call that gives a tuple of tensors."""
        function = self.functions[name]
        if not backward:
            return lambda: (function(*tensors),)
        wanted = [at >= self.first_leaf and x.is_floating_point() for at, x in enumerate(tensors)]
        tensors = [x.detach().requires_grad_(is_wanted) for x, is_wanted in zip(tensors, wanted, strict=True)]
        y = function(*tensors)
        torch.manual_seed(1)
        cotangent = torch.empty_like(y).copy_(torch.randn(y.shape, dtype=y.dtype, device=y.device))
        return partial(torch.autograd.grad, y, [x for x in tensors if x.requires_grad], cotangent, retain_graph=True)

    def compile(self, passes=(False, True)):
        """For the first stage of `in_turns`. It keeps no tensor, since all the processes share the GPU's memory.

        cuDNN would time its algorithms amid the other processes. It stores those for `deterministic` apart.
        """
        torch.backends.cudnn.deterministic = True
        tensors = self.make()
        for name in self.functions:
            for backward in passes:
                self.work(name, tensors, backward)()
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True

    def microseconds(self, backward, tuning_seconds):
        """By name, once each has given dnnc's results."""
        tensors = self.make()
        tune(lambda: self.work("dnnc", tensors, backward)(), tuning_seconds)
        works = {name: self.work(name, tensors, backward) for name in self.functions}
        ours = works["dnnc"]()
        for name, work in works.items():
            for got, expected in zip(ours, work(), strict=True):
                # A rounding that moves a value across ReLU's corner changes all of its gradient.
                require_close(name, got, expected, 0.05 if backward else 0.02)
        return race(works)


def require_close(peer, got, expected, tolerance):
    error = float((got.float() - expected.float()).norm() / expected.float().norm())
    assert error <= tolerance, f"a result of shape {list(got.shape)} differs from that of {peer} by {error:.1%}"


def tune(work, seconds):
    if seconds:
        with dnnc.tune(seconds):
            work()


@cache
def timer():
    return Timer(require_gpu("this benchmark"))


def race(works):
    """The GPU's time for each, in µs. It first idles, so that it never waits for autograd's Python."""

    def with_a_head_start(work):
        torch.cuda._sleep(HEAD_START_CYCLES)
        return timer().microseconds(work, RUNS)

    return medians_of_rounds(with_a_head_start, works, ROUNDS)


def peak_bytes(work):
    """The most that it has allocated at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def compiled_peer(function, options):
    functorch_config.donated_buffer = False  # or its backward pass could run only once
    return torch.compile(function, mode=options.mode, dynamic=False)


def print_header(*names):
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))


def print_row(*cells):
    print(f"| {' | '.join(f'{x:.1f}' if isinstance(x, float) else str(x) for x in cells)} |", flush=True)


def run_cases(description, cases, measure, report):
    """The command of a benchmark whose cases, given by name, take turns.

    `measure(options, case)` is their work. `report` takes pairs of a name and a result, and yields what is missed.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="SUBSTRING", help="only the cases with one of these in their name")
    parser.add_argument("--tune", nargs="?", type=float, const=5, metavar="SECONDS", help="tune each pass for so long")
    slowly = {"action": "store_const", "const": "max-autotune-no-cudagraphs", "default": "default"}
    parser.add_argument("--max-autotune", dest="mode", help="torch.compile's mode", **slowly)
    options, failed = parser.parse_args(), []
    if not (names := [name for name in cases if any(part in name for part in options.only or [""])]):
        parser.error(f"no such case among: {'; '.join(cases)}")

    def results():
        for name, result in in_turns(lambda name: measure(options, cases[name]), names):
            if result is None:
                failed.append(f"{name} failed")
            else:
                yield name, result

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of its own
    tuning = f"tuned for {options.tune:g} s a pass" if options.tune else "untuned"
    print(f"torch {torch.__version__}, compiling in its {options.mode} mode; dnnc {tuning}; times in µs\n", flush=True)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.setdefault("DNNC_CACHE_DIR", empty)
        misses = [*report(results()), *failed]
    sys.exit("\n".join(f"missed: {miss}" for miss in misses) or None)
