"""Plants faults in a copy of the compiler, one at a time, and shows that the quick random cases catch each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]

# For each: a file, a right piece of it, and the wrong one.
FAULTS = {
    "simplify drops a rounding between two casts": (
        "passes/simplify.py",
        " as wider,) if wider.dtype.holds(source.dtype):",
        " as wider,) if wider.dtype.is_float:",
    ),
    "simplify shares nodes that differ in an attribute": (
        "passes/simplify.py",
        "for value in node.attributes().values())",
        "for key, value in node.attributes().items() if key != 'guards')",
    ),
    "contract loses the sign of a subtrahend": ("passes/contract.py", 'right if node.op == "add" else -right', "right"),
    "fuse keeps a reduction with readers of other rows": (
        "passes/uses.py",
        "used == set(group.kept) if group.spaces else used <= set(group.axes)",
        "used <= set(group.axes)",
    ),
    "the gradient of a strided view fills its holes": (
        "passes/gradients.py",
        "guards += [-(distance % abs(step))] if pivot else",
        "guards += [] if pivot else",
    ),
    "tied maxima each get the whole gradient": ("passes/gradients.py", ' / reduce("add", wins, node.axes)', ""),
    "attend shifts a mask by one key": ("passes/attend.py", '[high - low - (node.op[1] == "t")]', "[high - low + 1]"),
    "the emitter pads with 0 whatever the fill": (
        "lowering/emitter.py",
        "(fill == 0 and (is_zero(source)",
        "(True and (is_zero(source)",
    ),
    "the emitter gathers at a negative index": (
        "lowering/emitter.py",
        '("ge", Literal.of(0, found.dtype))',
        '("ge", Literal.of(-1, found.dtype))',
    ),
    "the emitter gives a tied window to its last maximum": (
        "lowering/emitter.py",
        'apply("le", x, top, dtype=BOOL)',
        'apply("lt", x, top, dtype=BOOL)',
    ),
}


def first_failure(root, tests):
    """Its id and its message, if there is one."""
    command, environment = (
        [sys.executable, "-m", "pytest", "-xq", "--tb=no", tests],
        {"PYTHONPATH": str(root), "COLUMNS": "300"},
    )
    run = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    failure = re.search(r"^FAILED (\S+)(.*)", run.stdout, re.MULTILINE)
    assert failure or run.returncode == 0, run.stdout + run.stderr
    return failure and failure.groups()


def is_caught(name):
    file, right, wrong = FAULTS[name]
    with tempfile.TemporaryDirectory() as folder:
        for part in ("dnnc", "tests"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        planted = Path(folder, "dnnc", file)
        planted.write_text(planted.read_text().replace(right, wrong))
        failure = first_failure(folder, "tests/differential/test_random_programs.py::test_case")
    assert not (failure and first_failure(ROOT, failure[0])), f"{failure[0]} fails without any fault"
    print(f"{name}: {'caught by ' + ''.join(failure).split('::')[1] if failure else 'NOT CAUGHT'}", flush=True)
    return bool(failure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the faults with one of these in their names")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = [name for name in FAULTS if any(word in name for word in options.words or [""])]
    with ThreadPoolExecutor(options.processes) as threads:
        sys.exit(not all(list(threads.map(is_caught, names))))
