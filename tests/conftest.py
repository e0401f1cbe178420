import pytest

from normc import samples
from normc.kernel import TARGETS
from normc_codegen import numpy_target, scheduler


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMC_CACHE_DIR", str(tmp_path_factory.mktemp("machine_code")))
        yield


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes small arrays take the paths of large ones: many blocks, cut rows, accumulators."""
    monkeypatch.setattr(scheduler, "ROW_LIMIT", 8)
    monkeypatch.setattr(samples, "ROW_LIMIT", 8)
    monkeypatch.setattr(scheduler, "_NOT_WORTH_CUTTING", 3)
    monkeypatch.setattr(numpy_target, "_BLOCK_BYTES", 256)
