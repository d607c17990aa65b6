"""Work in forked processes, which start with the imports done and may be held to limits."""

import multiprocessing
import os
import resource
import warnings
from pathlib import Path


def start(work, **caps):
    """`caps` are the names of `resource.RLIMIT_*`. Gives a function that waits for the result, or what was raised."""
    receiver, sender = (context := multiprocessing.get_context("fork")).Pipe(duplex=False)

    def run():
        for name, most in ({"CORE": 0} | caps).items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    def result():
        try:
            return receiver.recv() if receiver.poll(300) else TimeoutError()
        finally:
            process.kill()
            process.join()

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        (process := context.Process(target=run)).start()
    sender.close()
    return result


def capped(work, seconds=5, more_bytes=1 << 30):
    """Seconds of the processor, which a busy machine does not add to. Past them the process dies: an `EOFError`."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    return start(work, CPU=seconds, AS=mapped + more_bytes)()


def on_a_full_disk(work, room=0):
    """No file can grow past `room` bytes. Unlike permissions, that holds for root too."""
    return start(work, FSIZE=room)()
