"""oneDNN's problems, from benchdnn's command lines and batch files and from `ONEDNN_VERBOSE` logs."""

from dnnc.frontends.benchdnn.batch import read_batch, read_line
from dnnc.frontends.benchdnn.drivers import translate
from dnnc.frontends.benchdnn.log import is_log, read_log
from dnnc.frontends.benchdnn.problem import Invalid, Problem, Reading
from dnnc.frontends.benchdnn.writer import Replay

__all__ = [
    "Invalid",
    "Problem",
    "Reading",
    "Replay",
    "is_log",
    "read_batch",
    "read_line",
    "read_log",
    "translate",
]
