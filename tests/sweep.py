"""The long mode of tests/differential: many random cases, on the GPU if there is one and else in the interpreter."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

_PATIENCE_SECONDS = 600


class Outcome(NamedTuple):
    program: str = ""
    forms: frozenset = frozenset()
    failure: str = ""
    spoils_process: bool = False


def run_case(number, options):
    # Imported here, so that only the workers open the GPU.
    from differential.assembly import assemble
    from differential.cases import for_case
    from differential.checks import check
    from differential.configs import form

    outcomes = []

    def attempt(case):
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
        try:
            chosen = (assemble if options.assemble else check)(case)
        except Exception as error:
            may_have_faulted = torch.cuda.is_initialized() and not isinstance(error, AssertionError)
            outcomes.append(Outcome(failure=f"{case}\n{traceback.format_exc(-4)}", spoils_process=may_have_faulted))
            if options.shrink:
                raise
        else:
            outcomes.append(Outcome(str(case.program), frozenset(map(form, chosen))))
        finally:
            faulthandler.cancel_dump_traceback_later()

    torch.set_num_threads(1)
    try:
        for_case(number, attempt, options.shrink, is_large=options.assemble)
    except Exception:
        return outcomes[-1] if outcomes else Outcome(failure=traceback.format_exc())
    return outcomes[-1]


def work(numbers, options, deadline, outcomes):
    """Drives one process. One that has crashed or hung, or may have spoilt its GPU context, is replaced."""
    pool = None
    while time.monotonic() < deadline and (number := next(numbers, None)) is not None:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            outcome = pool.submit(run_case, number, options).result()
        except BrokenProcessPool:
            outcome = Outcome(failure="Its process crashed, or hung and was ended.", spoils_process=True)
        if outcome.failure:
            print(f"case {number} FAILED\n{outcome.failure}", flush=True)
        if outcome.spoils_process:
            pool = pool.shutdown()
        outcomes[number] = outcome
        if len(outcomes) % 100 == 0:
            print(f"{len(outcomes)} cases", file=sys.stderr, flush=True)
    if pool:
        pool.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the number of the first; a number always gives one case")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after so long")
    parser.add_argument("--shrink", action="store_true", help="report the simplest case that fails likewise")
    parser.add_argument("--assemble", action="store_true", help="only compile large products, and check their SASS")
    options, outcomes, start = parser.parse_args(), {}, time.monotonic()
    numbers = iter(range(options.first, options.first + options.cases))
    with tempfile.TemporaryDirectory() as binaries, ThreadPoolExecutor(options.processes) as threads:
        os.environ["TRITON_CACHE_DIR"] = binaries
        list(threads.map(lambda _: work(numbers, options, start + options.seconds, outcomes), range(options.processes)))
    failed = sorted(number for number, outcome in outcomes.items() if outcome.failure)
    for name, count in sorted(Counter(name for outcome in outcomes.values() for name in outcome.forms).items()):
        print(f"{count:6} {name}")
    programs = {outcome.program for outcome in outcomes.values() if not outcome.failure}
    print(f"Cases {options.first} to {max(outcomes)} took {time.monotonic() - start:.0f} s.")
    print(f"{len(outcomes) - len(failed)} passed, with {len(programs)} distinct graphs. {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
