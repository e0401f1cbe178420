import platform

import pytest

from campaign import PROCESSORS, built_for, small_blocks


@pytest.fixture(params=["numpy", "native"])
def target(request):
    return request.param


@pytest.fixture(params=["host", *PROCESSORS] if platform.machine() == "x86_64" else ["host"])
def processor(request):
    with built_for(request.param):
        yield


@pytest.fixture
def tiny_blocks():
    with small_blocks(8):
        yield
