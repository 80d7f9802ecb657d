import functools

import pytest
from hypothesis import HealthCheck, settings

from lockstep import LLM
from support import tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model in tiny.VARIANTS. Tests that change files use `model_copy`."""

    @functools.cache
    def folder_of(variant):
        return tiny.save(variant, tmp_path_factory.mktemp(variant))

    return folder_of


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return tiny.copy(tiny_model("llama"), tmp_path / "model")


@pytest.fixture(scope="session")
def llm(tiny_model):
    with LLM(tiny_model("llama")) as opened:
        yield opened
