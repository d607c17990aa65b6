"""Winners as JSON that a team can commit. A file is data: it is checked whole, and then only matched against."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dnnc.errors import Error, unknown
from dnnc.ir import limits

FORMAT_VERSION = 1


class Winner(NamedTuple):
    gpu: str
    name: str
    config: dict[str, Any]
    """Its fields by name. Another version of dnnc may have other fields."""
    microseconds: float
    computation: str

    @property
    def key(self) -> tuple[str, str]:
        return self.computation, self.gpu


def to_json(winners: Iterable[Winner]) -> str:
    """A line for each, in the order given, so that a new winner is a small diff."""
    entries = ",".join(f"\n    {json.dumps(winner._asdict())}" for winner in winners)
    text = f'{{\n  "format": {FORMAT_VERSION},\n  "winners": [{entries}\n  ]\n}}\n'
    if len(text) > limits.WINNERS_BYTES.most:
        raise Error(f"there are too many winners to export: {limits.WINNERS_BYTES}")
    return text


def read_winners(path: Path) -> list[Winner]:
    try:
        with path.open("rb") as file:
            limits.WINNERS_BYTES.check(len(data := file.read(limits.WINNERS_BYTES.most + 1)))
        return _winners(json.loads(_without_trailing_commas(data.decode(json.detect_encoding(data)))))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Error(f"cannot read {path}: it is not JSON ({error})") from None
    except (OSError, ValueError, Error) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _without_trailing_commas(text: str) -> str:
    """Deleting the last winner's line leaves one."""
    if not re.search(comma := r",(?=\s*+[]}])", text):
        return text
    return re.sub(rf'("(?:[^"\\]|\\.)*+"?)|{comma}', lambda found: found[1] or " ", text)


def _winners(document: object) -> list[Winner]:
    match document:
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise Error(f"it has format {version}, which needs a newer dnnc")
        case {"format": 1, "winners": list(entries)}:
            numbers: dict[tuple[str, str], int] = {}
            winners = [checked(number, entry) for number, entry in enumerate(entries, 1)]
            for number, winner in enumerate(winners, 1):
                if (first := numbers.setdefault(winner.key, number)) != number:
                    raise Error(f"{_title(number, winner.name)} has winner {first}'s computation and GPU; delete one")
            return winners
    raise Error('it is not {"format": 1, "winners": [...]}, as `dnnc cache export` writes')


def checked(number: int, entry: object) -> Winner:
    if not isinstance(entry, dict):
        raise Error(f"winner {number} must be an object, not {reprlib.repr(entry)}")
    title = _title(number, entry.get("name"))
    for field in entry.keys() - _FIELDS.keys():
        raise Error(f"{title} has an {unknown('field', field, _FIELDS)}")
    for field, (expected, is_valid) in _FIELDS.items():
        if field not in entry:
            raise Error(f"{title} lacks {field!r}")
        if not is_valid(entry[field]):
            raise Error(f"{title}: {field!r} must be {expected}, not {reprlib.repr(entry[field])}")
    return Winner(**entry)._replace(microseconds=float(entry["microseconds"]))


def _title(number: int, name: object) -> str:
    return f"winner {number} ({reprlib.repr(name)})" if isinstance(name, str) else f"winner {number}"


def _is_text(value: object, pattern: str = r"[^\ud800-\udfff]*") -> bool:
    """JSON can spell half of a surrogate pair, which SQLite cannot hold."""
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def _is_config(value: object) -> bool:
    if not isinstance(value, dict) or not _is_text(value.get("schedule")):
        return False
    settings = (x if isinstance(x, list) else [x] for field, x in value.items() if field != "schedule")
    return all(isinstance(item, int) for setting in settings for item in setting)


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "gpu": ("text", _is_text),
    "name": ("text", _is_text),
    "config": ("an object with a schedule's name, and otherwise integers, flags and lists of them", _is_config),
    "microseconds": ("a time", lambda value: type(value) in (int, float) and 0 <= value < 1e15),
    "computation": ("64 lower-case hex digits", lambda value: _is_text(value, "[0-9a-f]{64}")),
}
