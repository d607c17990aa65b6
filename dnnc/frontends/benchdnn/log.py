"""The lines that oneDNN 3 prints under `ONEDNN_VERBOSE`."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from dnnc.errors import Error, Location, located
from dnnc.frontends.benchdnn.drivers import require_driver
from dnnc.frontends.benchdnn.problem import Memory, Problem, Reading

_MARK = re.compile(r"\b(?:one)?dnnl?_verbose,")
_EXECUTION = re.compile(rf"{_MARK.pattern}(?:v[0-9]+,)?(?:[0-9.]+,)?(?:(\w+),)?exec,(.*)")
_MEMORY = re.compile(
    r"(?P<name>\w+?)[:_](?P<dtype>undef|(?:bf|[fsu])[0-9]+(?:_e[0-9]m[0-9])?|e8m0)"
    r":(?P<properties>\w*):(?P<kind>\w+):(?P<tag>\w*)(?::(?P<strides>[0-9x]*))?"
    r":(?:f[0-9]+)?(?P<extras>(?::[a-z][\w.]*)*?)(?:_mask(?P<mask>[0-9]+))?"
)
_DRIVERS = {
    **{"batch_normalization": "bnorm", "group_normalization": "gnorm", "layer_normalization": "lnorm"},
    **{"convolution": "conv", "deconvolution": "deconv", "inner_product": "ip", "gemm_api": "matmul"},
    **{"pooling": "pool", "zero_pad": "zeropad"},
}
_DIRECTIONS = {
    **{"forward_training": "FWD_D", "forward_inference": "FWD_I"},
    **{"backward_data": "BWD_D", "backward_weights": "BWD_W", "backward": "BWD_DW"},
}
_EXTRAS = {"s8m": "s8s8_comp", "zpm": "zp_comp"}


def is_log(text: str) -> bool:
    return _MARK.search(text) is not None


def read_log(text: str, file: str, driver: str | None = None) -> Reading:
    """Each primitive that ran, once; or only one driver's. The application's own output may lie between."""
    reading, calls = Reading(), Counter[str]()
    first: dict[str, Problem] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (found := _EXECUTION.search(line)):
            continue
        if found[1] not in (None, "primitive"):
            reading.notes[f"the log's {found[1]} lines are not replayed, but the primitives that they ran are"] = None
            continue
        calls[key := found[2].strip().rsplit(",", found[2].count(",") > 7)[0]] += 1
        if key not in first:
            location = Location(file, number, found.start() + 1, line)
            try:
                with located(location):
                    first[key] = _problem(key.split(","), location)
            except Error as error:
                reading.unread.append(error)
    wanted = driver and require_driver(driver)
    reading.problems = [replace(x, calls=calls[key]) for key, x in first.items() if wanted in (None, x.driver)]
    return reading


def _problem(fields: list[str], location: Location) -> Problem:
    if len(fields) != 8:
        raise Error("this line is cut short or mixed with another: it lacks oneDNN's fields")
    engine, primitive, _, direction, tensors, attributes, auxiliary, descriptor = fields
    driver = _DRIVERS.get(primitive, primitive)
    options = {"prop" if driver == "rnn" else "dir": _DIRECTIONS.get(direction, direction)}
    options = {} if direction == "undef" else options
    options |= {"cross-engine": engine} if engine in ("cpu2gpu", "gpu2cpu") else {}
    pairs = (word.partition(":") for word in f"{auxiliary} {attributes}".split())
    options |= {name: value or "on" for name, colon, value in pairs if value or not colon}
    memories: dict[str, Memory] = {}
    for text in tensors.split():
        if not (parts := _MEMORY.fullmatch(text)):
            raise Error(f"cannot read the memory descriptor {text!r}")
        name, is_free = parts["name"], "a" in parts["properties"]
        if parts["dtype"] == "undef":
            continue
        if not is_free and parts["kind"] != "blocked":
            raise Error(f"dnnc cannot honour {name}'s format, {parts['kind']}")
        if name == "src" and driver in ("binary", "concat", "sum"):
            name += str(len(memories))
        layout = ("any", "") if is_free else (parts["tag"], parts["strides"] or "")
        memories[name] = Memory(parts["dtype"], *layout)
        options |= {"bia_mask": parts["mask"]} if parts["mask"] else {}
        # Sums that are appended to weights are work for the reorder that writes them. dnnc's products find their own.
        if parts["extras"] and (driver, name) == ("reorder", "dst"):
            options["oflag"] = "+".join(map(_flag, parts["extras"].split(":")[1:]))
    if not memories:
        raise Error("this line describes no tensor")
    return Problem(driver, options, descriptor.partition(" ")[0], location, memories)


def _flag(extra: str) -> str:
    return f"{_EXTRAS[extra[:3]]}:{extra[3:]}" if extra[:3] in _EXTRAS else extra
