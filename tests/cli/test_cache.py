import json
from pathlib import Path

import pytest

from dnnc.ir import limits
from dnnc.tuning import store, winners

ENTRY = {
    "gpu": "NVIDIA H100",
    "name": "größe[bold]",
    "config": {"lanes": [8, 256], "schedule": "row", "warps": 8},
    "microseconds": 2.5,
    "computation": "a" * 64,
}
OTHER = ENTRY | {"name": "f", "computation": "b" * 64}


def document(*entries):
    return json.dumps({"format": 1, "winners": entries}, indent=1, ensure_ascii=False)


def listed(command):
    return json.loads(command("cache list --json")[1])


def test_import_list_export_and_clear(command):
    Path("in.json").write_text(document(ENTRY, OTHER))
    assert command("cache import in.json")[0] == 0
    assert listed(command) == [OTHER, ENTRY]
    assert "größe[bold]" in command("cache list")[1]
    assert command("cache export out.json")[:2] == (0, "")
    lines = [
        "{",
        '  "format": 1,',
        '  "winners": [',
        f"    {json.dumps(OTHER)},",
        f"    {json.dumps(ENTRY)}",
        "  ]",
        "}",
    ]
    assert command("cache export")[1] == Path("out.json").read_text() == "\n".join(lines) + "\n"
    assert "deleted 2" in command("cache clear")[2]
    assert listed(command) == []
    assert json.loads(command("cache list out.json --json")[1]) == [OTHER, ENTRY]


def test_only_an_import_makes_a_store(command):
    assert [command(f"cache {line}")[0] for line in ("list", "clear", "export empty.json")] == [0, 0, 0]
    assert not store.store_path().parent.exists()
    assert command("cache import empty.json")[0] == 0


def test_an_import_replaces_its_own_winners_and_keeps_the_others(command):
    slower = ENTRY | {"microseconds": 9}
    Path("old.json").write_text(document(ENTRY, OTHER))
    Path("new.json").write_text(document(slower))
    command("cache import old.json")
    command("cache import new.json")
    assert listed(command) == [OTHER, slower]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(command, encoding):
    Path("in.json").write_text(document(ENTRY), encoding, newline="\r\n")
    command("cache import in.json")
    assert listed(command) == [ENTRY]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ('{\n<<<<<<< HEAD\n"format": 1}', "line 2"),
        pytest.param("[" * 100000, "not JSON", id="deep"),
        ("[]", "as `dnnc cache export` writes"),
        ('{"format": 2}', "newer dnnc"),
        (document(OTHER, 7), "winner 2 must be an object"),
        (document(OTHER, {"name": "g"}), "winner 2 ('g') lacks 'gpu'"),
        (document(OTHER | {"cofig": 1}), "winner 1 ('f') has an unknown field 'cofig'; did you mean 'config'"),
        (document(OTHER | {"config": "row"}), "winner 1 ('f'): 'config' must be"),
        (document(OTHER | {"config": {"schedule": "row", "warps": "8"}}), "'config' must be"),
        (document(OTHER | {"microseconds": float("nan")}), "'microseconds' must be a time, not nan"),
        (document(OTHER | {"computation": "b"}), "'computation' must be 64"),
        (document(OTHER).replace("H100", r"\ud800"), "'gpu' must be text"),
        (document(OTHER, ENTRY, OTHER), "winner 3 ('f') has winner 1's computation and GPU"),
        pytest.param(document() + " " * limits.WINNERS_BYTES.most, "at most 16 MiB", id="large"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_failed_import_changes_nothing(command, text, message):
    Path("good.json").write_text(document(ENTRY))
    Path("bad.json").write_text(text)
    status, _, err = command("cache import good.json bad.json")
    assert (status, "cannot read bad.json" in err, message in err) == (2, True, True), err
    assert listed(command) == []


def test_an_export_that_cannot_be_made(command, monkeypatch):
    store.add([winners.Winner(**ENTRY)])
    assert "overwrite the store" in command("cache export cache/tunings.sqlite")[2]
    assert "cannot write" in command("cache export nowhere/out.json")[2]
    monkeypatch.setattr(limits, "WINNERS_BYTES", limits.WINNERS_BYTES._replace(most=100))
    assert "too many winners" in command("cache export")[2]
    assert listed(command) == [ENTRY]
