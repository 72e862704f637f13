import os

import pytest

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu.backend import CpuKernels
from kvrelay_kernels.cpu.library import ffi, installed_library, runnable_backends
from kvrelay_kernels.reference.backend import ReferenceKernels

# test_builds.py runs these tests again, on libraries that it builds in other ways.
OTHER_LIBRARY = os.environ.get("KERNELS_UNDER_TEST")
LIBRARY = ffi().dlopen(OTHER_LIBRARY) if OTHER_LIBRARY else installed_library()
BACKENDS = runnable_backends(LIBRARY)


@pytest.fixture(scope="module", params=BACKENDS)
def kernels(request):
    return CpuKernels(request.param, Cores.exactly(3), LIBRARY)


@pytest.fixture(scope="module")
def portable():
    """What every backend must equal, bit for bit: the plainest one, on one thread."""
    return CpuKernels("portable", Cores.exactly(1), LIBRARY)


@pytest.fixture(scope="module")
def reference():
    return ReferenceKernels(1)
