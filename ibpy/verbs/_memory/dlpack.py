"""Host tensors by DLPack, for objects such as PyTorch's that lack the buffer protocol."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ibpy._errors import InvalidArgument

_HOST_DEVICES = {1, 3, 11}  # the CPU's memory: plain, or pinned by CUDA or ROCm
_GPUS = {2: "CUDA", 10: "ROCm", 13: "CUDA managed", 14: "oneAPI"}
_READ_ONLY, _COPIED = 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    view: memoryview
    """Its bytes, which stay allocated while this lives."""
    code: int
    """A DLDataTypeCode."""
    itemsize: int
    shape: tuple[int, ...]


def import_tensor(source: Any) -> Tensor:
    name = type(source).__name__
    if hasattr(source, "__dlpack_device__"):  # first, since exporting from a GPU may wait for it
        _require_host(name, source.__dlpack_device__()[0])
    capsule = _export(source)
    tensor, flags = _contents(name, capsule)
    _require_host(name, tensor.device_type)
    itemsize, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise InvalidArgument(f"the items of this {name} are not whole bytes; view it as uint8")
    shape = tuple(tensor.shape[: tensor.ndim])
    size = math.prod(shape) * itemsize
    if size and tensor.strides and not _is_dense(shape, tensor.strides[: tensor.ndim]):
        raise InvalidArgument(f"this {name} has gaps or is transposed; pass its .contiguous()")
    memory = (c_uint8 * size).from_address((tensor.data or 0) + tensor.byte_offset)
    vars(memory)["capsule"] = capsule  # never consumed, so its own destructor frees the tensor
    view = memoryview(memory).cast("B") if size else memoryview(bytearray())
    if flags & (_READ_ONLY | _COPIED):  # what is written to a copy would be lost
        view = view.toreadonly()
    return Tensor(view, tensor.code, itemsize, shape)


def _require_host(name: str, device_type: int) -> None:
    if device_type not in _HOST_DEVICES:
        where = _GPUS.get(device_type, f"DLPack device type {device_type:d}")
        raise InvalidArgument(
            f"this {name} is in a GPU's memory ({where}), which the CPU cannot address; pass its "
            ".cpu(), or use the verbs with pd.register_dmabuf"
        )


def _export(source: Any) -> object:
    try:
        try:
            return source.__dlpack__(max_version=(1, 0))
        except TypeError:  # from before DLPack 1.0
            return source.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"this {type(source).__name__} cannot be shared: {error}") from None


def _contents(name: str, capsule: object) -> tuple[_DLTensor, int]:
    kind = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if kind == b"dltensor":
        return _DLTensor.from_address(_capsule_pointer(capsule, kind)), 0
    if kind == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, kind))
        if managed.major == 1:
            return managed.dl_tensor, managed.flags
    raise InvalidArgument(f"{name}.__dlpack__ gave no tensor of DLPack 0 or 1")


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    """In C order. The stride of an axis of length 1 means nothing."""
    return all(
        length == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    )
