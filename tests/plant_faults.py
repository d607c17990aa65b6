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


def plant(name):
    """The line on which the tests report their first failure, if they have one."""
    file, right, wrong = FAULTS[name]
    with tempfile.TemporaryDirectory() as folder:
        for part in ("dnnc", "tests"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        planted = Path(folder, "dnnc", file)
        planted.write_text(planted.read_text().replace(right, wrong))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-xq",
            "--tb=line",
            "tests/differential/test_random_programs.py::test_case",
        ]
        environment = os.environ | {"PYTHONPATH": folder, "COLUMNS": "200"}
        tests = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    caught = re.search(r"^FAILED .*::(.*)", tests.stdout, re.MULTILINE)
    print(f"{name}: {f'caught by {caught[1]}' if caught else f'NOT CAUGHT: {tests.stdout[-200:]}'}", flush=True)
    return caught


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the faults with one of these in their names")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = [name for name in FAULTS if any(word in name for word in options.words or [""])]
    with ThreadPoolExecutor(options.processes) as threads:
        sys.exit(not all(list(threads.map(plant, names))))
