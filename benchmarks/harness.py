"""What the benchmarks share."""

import multiprocessing
import statistics
import time

import torch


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
