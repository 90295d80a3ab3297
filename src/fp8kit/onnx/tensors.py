"""ONNX's element types and tensors, to and from PyTorch's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
_ONNX_TYPES = {dtype: number for number, dtype in DTYPES.items()}
_ARRAY_DTYPES = {
    dtype: np.dtype(helper.tensor_dtype_to_np_dtype(number)) for number, dtype in DTYPES.items()
}
_TENSOR_DTYPES = {array_dtype: dtype for dtype, array_dtype in _ARRAY_DTYPES.items()}
# PyTorch cannot exchange ml_dtypes' types with NumPy, so all cross as integers of their width.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(number: int) -> torch.dtype:
    if number not in DTYPES:
        known = number in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(number) if known else number
        raise ValueError(
            f"the element type {name} is not supported; fp8kit takes booleans, and integers and "
            "floats of 8 to 64 bits."
        )
    return DTYPES[number]


def onnx_type(dtype: torch.dtype) -> int:
    if dtype not in _ONNX_TYPES:
        raise TypeError(f"{dtype} is not one of the ONNX element types that fp8kit supports.")
    return _ONNX_TYPES[dtype]


def array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return _ARRAY_DTYPES[torch_dtype(onnx_type(dtype))]


def full_name(dtype: torch.dtype) -> str:
    """As NumPy and ml_dtypes have it, such as 'float8_e4m3fn'."""
    return str(dtype).removeprefix("torch.")


def to_tensor(value: TensorProto | NDArray[Any] | np.generic | Tensor) -> Tensor:
    """The result may share an array's memory. A tensor is returned as it is."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, TensorProto):
        value = _stored_array(value)
    if not isinstance(value, (np.ndarray, np.generic)):
        raise TypeError(f"a NumPy array or a tensor is needed; got {type(value).__name__}.")
    native = value.dtype.newbyteorder("=") if value.dtype.byteorder == ">" else value.dtype
    if native not in _TENSOR_DTYPES:
        raise TypeError(f"an array of booleans, integers or floats is needed; got {value.dtype}.")
    dtype = _TENSOR_DTYPES[native]
    if value.size == 0:
        return torch.empty(value.shape, dtype=dtype, device="cpu")
    array = np.require(value, native, ["C", "A", "W", "E"])
    # Flat, because NumPy allows a negative stride along a dimension of one.
    flat = array.reshape(-1) if array.size > 1 else array.flatten()
    carried = torch.from_numpy(flat.view(_ARRAY_DTYPES[_CARRIERS[dtype.itemsize]]))
    return carried.view(dtype).reshape(array.shape)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Contiguous, and it may share the memory of a tensor on the CPU."""
    carried = tensor.detach().view(_CARRIERS[tensor.dtype.itemsize]).contiguous().cpu()
    return carried.numpy().view(array_dtype(tensor.dtype))


def _stored_array(proto: TensorProto) -> NDArray[Any]:
    try:
        torch_dtype(proto.data_type)
        if proto.data_location == TensorProto.EXTERNAL:
            raise ValueError("its data is in another file; give the model's path.")
        if min(proto.dims, default=0) < 0:
            raise ValueError("no size may be negative.")
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise ValueError(
            f"tensor {proto.name!r} of shape {tuple(proto.dims)} cannot be read: {error}"
        ) from None
