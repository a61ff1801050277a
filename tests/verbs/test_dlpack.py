import weakref

import numpy as np
import pytest

import ibpy
from tests.tensors import BFLOAT16, Tensor


@pytest.fixture
def pd(rdma_device):
    with rdma_device.alloc_pd() as pd:
        yield pd


@pytest.mark.parametrize("options", [{}, {"code": BFLOAT16}, {"versioned": True}, {"device": 3}])
def test_a_region_is_the_tensors_own_memory_and_holds_it_until_closed(pd, options):
    array = np.arange(12, dtype="u2").reshape(3, 1, 4)[1:]
    address, alive = array.ctypes.data, weakref.ref(array)
    with pd.register(Tensor(array, **options)) as region:
        del array
        assert (region.address, len(region)) == (address, 16)
        region.view[:2] = bytes(2)
        assert alive().ravel()[:2].tolist() == [0, 5]
    assert alive() is None


def test_a_read_only_tensor_gets_no_write_rights(pd):
    tensor = Tensor(np.frombuffer(b"abcd", "u1"), versioned=True)
    with pytest.raises(ibpy.ProtectionError):
        pd.register(tensor, ibpy.Access.REMOTE_WRITE)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (Tensor(np.zeros((4, 4))[:, :2]), "has gaps"),
        (Tensor(np.zeros((2, 3)).T), "transposed"),
        (Tensor(np.zeros(4), device=2), r"GPU's memory \(CUDA\)"),
        (Tensor(np.zeros(4, "M8[s]")), "cannot be shared"),
    ],
)
def test_what_is_refused(pd, tensor, words):
    with pytest.raises(ibpy.InvalidArgument, match=words):
        pd.register(tensor)
