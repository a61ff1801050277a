"""Python buffers as plain runs of bytes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, TypeAlias

from ibpy._errors import InvalidArgument
from ibpy.verbs._resource import address_of
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Protocol

    from typing_extensions import Buffer as _Buffer

    from ibpy.verbs._memory.dlpack import Tensor
    from ibpy.verbs._ring import Piece, Region

    class _Array(Protocol):
        """NumPy's stubs declare the buffer protocol only from Python 3.12 on."""

        @property
        def __array_interface__(self) -> dict[str, Any]: ...

    class _Tensor(Protocol):
        def __dlpack_device__(self) -> tuple[Any, int]: ...

    Buffer: TypeAlias = _Buffer | _Array | _Tensor
    Local: TypeAlias = Piece | Region | Sequence[Piece | Region]
    Data: TypeAlias = Piece | Region | Buffer | Sequence[Piece | Region | Buffer]


def tensor_of(buffer: object) -> Tensor | None:
    """By DLPack, if the object speaks that."""
    if not hasattr(buffer, "__dlpack__"):
        return None
    from ibpy.verbs._memory.dlpack import import_tensor  # ctypes takes milliseconds to import

    return import_tensor(buffer)


def view_of(buffer: Buffer) -> memoryview:
    try:
        return memoryview(buffer)  # type: ignore[arg-type]
    except (TypeError, BufferError) as error:
        if tensor := tensor_of(buffer):
            return tensor.view
        if isinstance(error, BufferError):
            raise
        fix = (
            "encode it first"
            if isinstance(buffer, str)
            else "pass its .numpy()"
            if hasattr(buffer, "numpy")
            else "pass bytes, a bytearray, an mmap or a NumPy array"
        )
        raise TypeError(f"{type(buffer).__name__} is not a buffer; {fix}") from None
    except ValueError as error:  # NumPy's dates, or a view that was released
        raise InvalidArgument(
            f"the buffer cannot be read ({error}); pass its bytes, such as array.view('u1')"
        ) from None


def require_plain_data(view: memoryview) -> None:
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise InvalidArgument(
            "the buffer holds pointers to Python objects; use an array of plain numbers"
        )


def flat_bytes(buffer: Buffer) -> memoryview:
    """The buffer's own memory as bytes. While the view lives, the buffer cannot be resized."""
    with view_of(buffer) as view:
        require_plain_data(view)
        if not view.nbytes:
            raise InvalidArgument("an empty buffer cannot be registered; it needs 1 byte or more")
        if view.c_contiguous:
            return view.cast("B")
        if view.f_contiguous:
            from pickle import PickleBuffer

            return PickleBuffer(view[:]).raw()
    raise InvalidArgument(
        "the buffer has gaps; register the array that it is a view of, or a contiguous copy"
    )


def start_of(view: memoryview) -> int:
    with ffi.from_buffer(view) as pointer:
        return address_of(pointer)
