"""A stand-in for PyTorch's tensors: DLPack, and no buffer protocol."""

import ctypes

from ibpy.verbs._memory import dlpack

BFLOAT16 = 4


class Tensor:
    """NumPy makes the capsule. Without `versioned` it is that of DLPack before 1.0."""

    def __init__(self, array, code=None, device=1, versioned=False):
        self._array, self._code, self._device, self._versioned = array, code, device, versioned

    def __dlpack_device__(self):
        return self._device, 0

    def __dlpack__(self, **options):
        if options and not self._versioned:
            raise TypeError("unexpected keyword argument 'max_version'")
        capsule = self._array.__dlpack__(**options)
        if self._code is not None:
            address = dlpack._capsule_pointer(capsule, b"dltensor")
            ctypes.c_uint8.from_address(address + 20).value = self._code
        return capsule
