"""Triton source to a binary."""

from __future__ import annotations

import hashlib
import linecache
import sys
import types
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton._C.libtriton import ir as mlir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from dnnc.errors import Error
from dnnc.lowering import kernel as ir
from dnnc.lowering.printer import print_kernel, triton_type
from dnnc.lowering.schedules import Config
from dnnc.lowering.target import Target
from dnnc.runtime import disk_cache, early_loads, interpreter, ptxas
from dnnc.triton_kernels.threads import TRITON_BYTES

# The passes form the fused multiply-adds that are allowed, and only kernels that ask for it flush subnormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_SIGNATURE_NAMES = {"float8e4nv": "fp8e4nv", "float8e5": "fp8e5", "bfloat16": "bf16", "int1": "u1"}


@dataclass(frozen=True)
class Kernel:
    """A generated kernel, as `Compiled.kernels` lists them."""

    name: str
    source: str = field(repr=False)
    config: Config = field(compare=False)
    types: tuple[str, ...] = field(repr=False)
    aligned: tuple[int, ...] = field(repr=False)
    warps: int = field(repr=False)
    capability: int = field(repr=False)
    is_cooperative: bool = field(repr=False)
    starts_early: bool = field(repr=False)
    layout: ir.ThreadLayout | None = field(repr=False)
    registers: int = field(repr=False)
    loads_early: bool = field(repr=False)

    @staticmethod
    def of(kernel: ir.Kernel, config: Config, target: Target) -> Kernel:
        pointers = [f"*{_signature_name(triton_type(buffer.dtype, target))}" for buffer in kernel.buffers]
        types_ = (*pointers, *["i64" if kernel.wide else "i32"] * len(kernel.sizes))
        aligned = tuple(position for position, buffer in enumerate(kernel.buffers) if buffer.aligned)
        return Kernel(
            *print_kernel(kernel, target),
            config,
            types_,
            aligned,
            kernel.warps,
            target.capability,
            kernel.is_cooperative,
            kernel.starts_early,
            kernel.layout,
            kernel.registers,
            kernel.loads_early,
        )

    def compile(self) -> Assembly:
        """This needs no GPU."""
        with interpreter.LANGUAGE_LOCK:
            return _compile(self)


class Assembly(NamedTuple):
    asm: dict[str, Any]
    """Each stage's text by its name, such as "ptx", and the bytes of the "cubin"."""
    shared_bytes: int


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


def binary(kernel: Kernel) -> Binary:
    """From Triton's cache folder, if it is there. The caller holds `LANGUAGE_LOCK`, or is alone in its process."""
    options = kernel.capability, kernel.warps, kernel.registers, kernel.loads_early
    described = kernel.source, kernel.types, kernel.aligned, options
    key = _digest(repr((described, _toolchain(), get_cache_invalidating_env_vars())))
    if stored := disk_cache.read(key):
        cubin, shared_bytes = stored[4:], int.from_bytes(stored[:4])
    else:
        asm, shared_bytes = _compile(kernel)
        cubin = asm["cubin"]
        disk_cache.write(key, shared_bytes.to_bytes(4) + cubin)
    if kernel.layout:
        assert 0 < shared_bytes <= TRITON_BYTES
        return Binary(cubin, TRITON_BYTES + kernel.layout.shared_bytes)
    return Binary(cubin, shared_bytes)


@cache
def _toolchain() -> str:
    """What else a binary depends on."""
    files = sorted(Path(__file__).parents[1].glob("triton_kernels/*.py"))
    files += map(Path, (early_loads.__file__, ptxas.__file__, __file__))
    return _digest(repr((triton.__version__, [file.read_bytes() for file in files])))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _compile(kernel: Kernel) -> Assembly:
    """The stages of `triton.compile`. That would first hash all of Triton's library, for as long as they take."""
    function, target = triton_function(kernel.name, kernel.source), GPUTarget("cuda", kernel.capability, 32)
    signature = dict(zip(function.arg_names, kernel.types, strict=True))
    hints = {(position,): [["tt.divisibility", 16]] for position in kernel.aligned}
    source = (GluonASTSource if kernel.layout else ASTSource)(function, signature, {}, hints)
    backend, context = make_backend(target), mlir.context()
    options = backend.parse_options({"num_warps": kernel.warps, "maxnreg": kernel.registers or None, **_OPTIONS})
    mlir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    asm, metadata = {}, {"target": target, **vars(options)}
    for name, stage in stages.items():
        try:
            module = stage(module, metadata)
        except OSError as error:
            raise Error(f"cannot compile {kernel.name}: {error}; the assembler needs room in TMPDIR") from error
        module = early_loads.load_early(module) if name == "ttgir" and kernel.loads_early else module
        module = ptxas.avoid_miscompiles(module) if name == "ptx" else module
        asm[name] = module if name == "cubin" else str(module)
    assert not metadata["global_scratch_size"]
    return Assembly(asm, metadata["shared"])


@cache
def triton_function(name: str, source: str) -> Any:
    """Triton reads a function's source through `inspect`, for which a line cache entry is as good as a file."""
    module = types.ModuleType(f"dnnc_kernel_{_digest(source)[:16]}")
    file = f"<{module.__name__}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    return getattr(module, name)


def _signature_name(name: str) -> str:
    return _SIGNATURE_NAMES.get(name) or name.replace("float", "fp").replace("uint", "u").replace("int", "i")
