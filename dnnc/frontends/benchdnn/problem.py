"""A problem as oneDNN's tools state it: a driver, its options and a descriptor of the sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dnnc.errors import Error, Location


class Invalid(Error):
    """Options and sizes that define no primitive. Option lists yield many, and benchdnn skips them."""


@dataclass(frozen=True)
class Memory:
    """A tensor's type, in oneDNN's words."""

    dtype: str
    tag: str = "any"
    strides: str = ""


@dataclass(frozen=True)
class Problem:
    driver: str
    options: Mapping[str, str]
    """One value each. Those that are left out have the driver's default."""
    descriptor: str
    location: Location
    memories: Mapping[str, Memory] = field(default_factory=dict)
    """A log states each tensor's type, in place of the options for types, tags and strides."""
    calls: int = 1
    """How often a log has it."""

    def __str__(self) -> str:
        options = (f"--{name}={value}" for name, value in self.options.items())
        tensors = (f"{name}:{x.dtype}:{x.strides or x.tag}" for name, x in self.memories.items())
        return " ".join([f"--{self.driver}", *options, *tensors, self.descriptor])


@dataclass
class Reading:
    """What a command line, a batch file or a log holds."""

    problems: list[Problem] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    """What it asks for beside the problems, and dnnc does not do."""
    unread: list[Error] = field(default_factory=list)
    """The lines of a log that state no problem that dnnc can read."""
