import functools

import pytest
import torch

from support import gpu_models


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    @functools.cache
    def folder_of(variant, dtype="float16"):
        return gpu_models.save(variant, dtype, tmp_path_factory.mktemp(variant))

    return folder_of


@pytest.fixture(autouse=True)
def give_the_cards_memory_back():
    """Empties torch's cache, which would keep memory from the other test processes."""
    yield
    torch.cuda.empty_cache()
