"""Files as people save them read like the clean ones."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from inputs.samples import BATCH, EXPORT, LOG, PROGRAM

FILES = {
    "m.dnn": (PROGRAM, "compile {} --emit ir"),
    "program": (PROGRAM, "compile {} --emit ir"),
    "batch": (BATCH, "compile {} --emit ir"),
    "app.log": (LOG, "compile {} --emit ir"),
    "team.json": (EXPORT, "cache list {} --json"),
}
WAYS = {
    "a byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: re.sub("(?m)^ *", "\t", text),
    "spaces at the ends of lines": lambda text: text.replace("\n", " \t\n"),
    "no last line break": str.rstrip,
}


def printed(command, name, data):
    Path(name).write_bytes(data)
    status, out, err = command(FILES[name.lower()][1].format(name))
    assert (status, bool(out)) == (0, True), err
    return out


@pytest.mark.parametrize("name", FILES)
def test_ways_to_save_text(command, name):
    text, _ = FILES[name]
    clean = printed(command, name, text.encode())
    assert [way for way, change in WAYS.items() if printed(command, name, change(text).encode()) != clean] == []
    assert printed(command, name.upper(), text.encode()) == clean


@pytest.mark.parametrize(
    ("name", "ends"), [("m.dnn", r"(?<=[^(\[])(?=[)\]])"), ("team.json", r"(?<=[^,\s])(?=\s*[\]}])")]
)
def test_trailing_commas(command, name, ends):
    text = FILES[name][0].replace("(B * 2)", "B")
    assert printed(command, name, re.sub(ends, ",", text).encode()) == printed(command, name, text.encode())


def test_a_comma_before_a_bracket_in_a_name_stays(command):
    assert 'f\\",]' in printed(command, "team.json", EXPORT.replace('"f"', '"f\\",]"').encode())


def test_a_trailing_comma_in_sizes(command):
    assert command("compile m.dnn --dim B=2,3,") == command("compile m.dnn --dim B=2,3")


def test_a_log_among_output_in_another_encoding(command):
    assert printed(command, "app.log", "größe\n".encode("latin-1") + LOG.encode()) == printed(
        command, "app.log", LOG.encode()
    )


@pytest.mark.parametrize("name", ["m.dnn", "batch", "app.log"])
def test_utf_16_is_named_as_the_cause(command, name):
    Path(name).write_text(FILES[name][0], "utf-16")
    assert command(f"compile {name}")[::2] == (2, f"error: cannot read {name}: it is not UTF-8 text\n")


def test_a_pipe(command):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write(PROGRAM)
        pipe.close()
        assert command(f"compile /dev/fd/{reading} --emit ir")[1] == printed(command, "m.dnn", PROGRAM.encode())


def test_tensor_files_with_suffixes_in_capitals(command):
    with open("IN.NPZ", "wb") as file:
        np.savez(file, x=np.zeros((2, 8)), n=np.array(8))
    assert command("run m.dnn --inputs IN.NPZ -o OUT.NPZ")[0] == 0
    assert np.load("OUT.NPZ")["y"].tolist() == [[1] * 8] * 2
