import pytest

from campaign import small_blocks
from normc.jit.kernel import TARGETS


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMC_CACHE_DIR", str(tmp_path_factory.mktemp("machine_code")))
        yield


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def tiny_blocks():
    with small_blocks(8):
        yield
