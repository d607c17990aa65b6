"""Named tensors in `.npz` and `.safetensors` files."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from dnnc.api.loading import file_errors
from dnnc.cli.saving import saving
from dnnc.errors import Error
from dnnc.ir.dtypes import DType
from dnnc.runtime.evaluator import round_to

_UNFIT_NAMES = {".npz": r"\x00|(^|[/\\])\.\.[/\\]", ".safetensors": r"\A__metadata__\Z"}
"""A `.npz` is an archive, in which a name is a path: it ends at a NUL, and must not lead out of its folder."""


def require_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _UNFIT_NAMES:
        raise Error(f"{path} must be a .npz or a .safetensors file")
    return suffix


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with file_errors("read", path):
        if require_format(path) == ".safetensors":
            return safetensors.torch.load_file(path)
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="))) for name, x in arrays.items()}
        except (zipfile.BadZipFile, zlib.error, TypeError, AttributeError, EOFError, RuntimeError) as error:
            raise ValueError(f"it is not an archive of numeric arrays ({error})") from None


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Row-major. NumPy has no bf16 or 8-bit floats, so a `.npz` holds them as f32, which loses nothing."""
    dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    suffix = require_format(path)
    if unfit := [name for name in tensors if re.search(_UNFIT_NAMES[suffix], name)]:
        raise Error(f"a {suffix} file cannot hold a tensor named {unfit[0]!r}; take the other format")
    with saving(path) as new:
        if suffix == ".safetensors":
            safetensors.torch.save_file(dense, new)
            return
        with zipfile.ZipFile(new, "w") as archive:
            for name, tensor in dense.items():
                is_foreign = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, (tensor.float() if is_foreign else tensor).numpy())


def as_declared(name: str, tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    """Floats are rounded to a declared float type, as NumPy's default f64 must be. An integer type must fit."""
    if tensor.dtype == dtype.storage:
        return tensor
    if tensor.is_complex():
        raise Error(f"{name!r} is {dtype}, but its file holds {tensor.dtype}")
    wide = tensor.double() if tensor.is_floating_point() else tensor.long()
    converted = round_to(wide, dtype)
    has_wrapped = tensor.dtype == torch.uint64 and bool((wide < 0).any())
    if has_wrapped or not (dtype.is_float or torch.equal(converted.to(wide.dtype), wide)):
        raise Error(f"{name!r} is {dtype}, but its file holds {tensor.dtype} values that {dtype} cannot")
    return converted.to(dtype.storage)
