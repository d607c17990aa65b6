"""ONNX's element types and arrays as dnnc's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper

from dnnc.errors import Error
from dnnc.ir.dtypes import BF16, BOOL, F8_E4M3, F8_E5M2, F16, F32, F64, S4, S8, S32, S64, U4, U8, DType
from dnnc.ir.graph import Node

DTYPES: dict[int, DType] = {
    **{TensorProto.DOUBLE: F64, TensorProto.FLOAT: F32, TensorProto.FLOAT16: F16, TensorProto.BFLOAT16: BF16},
    **{TensorProto.FLOAT8E4M3FN: F8_E4M3, TensorProto.FLOAT8E5M2: F8_E5M2, TensorProto.BOOL: BOOL},
    **{TensorProto.INT64: S64, TensorProto.INT32: S32, TensorProto.INT8: S8, TensorProto.UINT8: U8},
    **{TensorProto.INT4: S4, TensorProto.UINT4: U4},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower() if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise Error(f"dnnc has no type {type_name(code)}")
    return DTYPES[code]


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(CODES[dtype])


def travelling_as(dtype: DType, shape: Sequence[object]) -> DType:
    """ONNX packs 4-bit values across rows, and dnnc does not. Where rows may be odd, each value takes a byte."""
    is_even = bool(shape) and isinstance(last := shape[-1], int) and last % 2 == 0
    return {S4: S8, U4: U8}[dtype] if dtype.is_nibble and not is_even else dtype


def to_torch(array: NDArray[Any], dtype: DType) -> torch.Tensor:
    """A copy, as a parameter of `dtype` takes it."""
    if dtype.is_nibble:
        nibbles = array.astype(np.int8).view(np.uint8) & 15
        return torch.from_numpy(np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4))
    copy = array.astype(numpy_dtype(dtype), order="C")
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(dtype.storage)


def to_numpy(tensor: torch.Tensor, like: Node) -> NDArray[Any]:
    """From the tensor that such a result travels in."""
    array: NDArray[Any] = tensor.cpu().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    if travelling_as(like.dtype, like.shape).is_nibble:
        array = np.stack([array, array >> 4], -1).reshape(*array.shape[:-1], 2 * array.shape[-1])
    return (array & 15 if like.dtype.is_nibble else array).view(numpy_dtype(like.dtype))
