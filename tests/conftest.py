import functools
import gc
import io
import os
import signal

import pytest
import sentencepiece
import torch
from hypothesis import HealthCheck, settings

from lockstep import LLM
from lockstep.base import machine
from support import blocks, effort, oracle, tiny, tiny_vision
from support.hub import local_hub
from support.serving import serve

os.environ["HF_DATASETS_OFFLINE"] = "1"  # lm-eval's tasks are local files
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"  # see support/gpu.py
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Ray, a browser, Triton's interpreter and lm-eval take half of all the time.
SLOW_SUITES = ("gpu", "playground", "test_ray.py", "test_batch_ray.py", "test_lm_eval.py")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow suites, as CI does")
    parser.addoption("--thorough", action="store_true", help="try every case of each sweep")


def pytest_configure(config):
    effort.is_thorough = config.option.thorough


def pytest_ignore_collect(collection_path, config):
    """pytest does not ask about a path that the command line names, so such a suite still runs."""
    return (collection_path.name in SLOW_SUITES and not config.option.slow) or None


def pytest_report_header(config):
    return [] if config.option.slow else f"without --slow, left out: {', '.join(SLOW_SUITES)}"


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch and transformers, for a second


def pytest_collection_modifyitems(items):
    """Files with few and long tests go first, so that no process is left to finish one alone."""
    slow = ("test_ray.py", "test_batch_ray.py", "test_workers.py", "test_lm_eval.py")
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def share_of_the_cores():
    """Threads spin, so pytest's processes would hold each other up. A test may ask for more."""
    num_processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    share = max(1, machine.default_num_threads() // num_processes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "default_num_threads", lambda: share)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model in tiny.VARIANTS, or a file in blocks.MIXES.

    To change files, use `model_copy`.
    """

    @functools.cache
    def folder_of(variant):
        if variant in blocks.MIXES:
            return blocks.save_mixed(
                folder_of("llama-blocks"), tmp_path_factory.mktemp("gguf") / variant
            )
        return tiny.save(variant, tmp_path_factory.mktemp(variant))

    return folder_of


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """The folder of a model in tiny_embedders.EMBEDDERS or RERANKERS."""
    from support import tiny_embedders  # slow to import

    return functools.cache(lambda name: tiny_embedders.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """The option `lora`, for the model of `llm`."""
    from support import adapters  # slow to import

    return adapters.save_several(tiny_model("llama"), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The folder of a model in tiny_vision.VARIANTS."""
    return functools.cache(lambda name: tiny_vision.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return tiny.copy(tiny_model("llama"), tmp_path / "model")


@pytest.fixture
def hub(model_copy, tmp_path, monkeypatch):
    with local_hub(model_copy, tmp_path, monkeypatch) as opened:
        yield opened


@pytest.fixture(scope="session")
def llm(tiny_model):
    with LLM(tiny_model("llama")) as opened:
        yield opened


@pytest.fixture(scope="session")
def sentencepiece_folder(tiny_model, tmp_path_factory):
    """A model with a vocabulary like Llama 2's, and no other tokenizer file."""
    folder = tiny.copy(tiny_model("llama"), tmp_path_factory.mktemp("sp") / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.PROSE.splitlines()),
        model_writer=model,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


@pytest.fixture(scope="session")
def _server(tiny_model):
    with serve(tiny_model("llama")) as opened:
        yield opened


@pytest.fixture
def server(_server):
    """The model of `llm` behind a socket, with the default settings."""
    yield _server
    _server.reset()


@pytest.fixture(scope="session")
def smollm_server():
    with serve(oracle.SMOLLM) as opened:
        yield opened
