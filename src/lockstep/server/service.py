"""What all requests share: the model, its engine, limits, metrics, the store and helper threads."""

import asyncio
import copy
import functools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from lockstep.api.images import ChatPrompt
from lockstep.api.requests import RequestBuilder
from lockstep.api.versions import Version, Versions
from lockstep.base.errors import ContextError, OptionError
from lockstep.engine.adapter import Adapter
from lockstep.engine.handle import EngineHandle
from lockstep.loading.model import Model
from lockstep.server import costs
from lockstep.server.batcher import UpdateBatcher
from lockstep.server.fields import FieldChecker
from lockstep.server.memory import Budget, Share, current_share, default_limit
from lockstep.server.metrics import Metrics
from lockstep.server.openai.responses.store import Store
from lockstep.server.recording.recorder import Recorder
from lockstep.server.settings import ServerSettings
from lockstep.text.conversation import Conversation

Result = TypeVar("Result")

# The number of helper threads for jobs of up to each size. Small ones never wait behind large.
_POOL_SIZES = {64 << 10: 4, 4 << 20: 2, math.inf: 1}
NUM_HELPER_THREADS = sum(_POOL_SIZES.values())


class _Shared:
    """What is set after the start, and so cannot be copied into a request's view."""

    num_queued = 0

    @functools.cached_property
    def batcher(self) -> UpdateBatcher:
        """Creates the batcher on first use, when there is an event loop."""
        return UpdateBatcher()


def _count_images(num_decoding_bytes: int, num_kept_bytes: int) -> None:
    if share := current_share.get():
        share.take(num_kept_bytes)
        share.need_scratch(num_decoding_bytes)


class Service:
    def __init__(
        self,
        model: Model,
        engine: EngineHandle,
        settings: ServerSettings,
        *,
        has_clients: bool = True,
    ) -> None:
        if (settings.max_input_tokens or 0) > model.max_context:
            raise OptionError(
                f"max_input_tokens is {settings.max_input_tokens}, "
                f"but the context is {model.max_context}"
            )
        if settings.admin and model.is_scripted:
            raise OptionError("a script or a function has no weights, so leave out --admin")
        if taken := [name for name in model.adapters if settings.means_base_model(name)]:
            raise OptionError(
                f"{taken[0]!r} names the base model, so give the adapter another name"
            )
        self.settings = settings
        self._has_clients = has_clients
        self.model_name = settings.served_model_name  # or a request's adapter's
        self._max_text_length = settings.max_text_length or max(10**6, 8 * model.full_context)
        self.versions = Versions(model, engine, self._prepare)
        self._pinned: Version | None = None
        self.started_at = int(time.time())
        self._shared = _Shared()
        self.budget = Budget(settings.request_memory or default_limit(model.max_context))
        self.metrics = Metrics(self.versions, self.budget)
        self.field_checker = FieldChecker()
        self.store = Store(settings.store, settings.store_size)
        self.recorder: Recorder | None = None
        self._pools = {
            size: ThreadPoolExecutor(count, "lockstep-http") for size, count in _POOL_SIZES.items()
        }

    def _prepare(self, model: Model) -> RequestBuilder:
        model.chat_template.compile()
        builder = RequestBuilder(model, self.check_text_length, _count_images)
        # Indexing it holds the GIL, and would stall clients.
        if self._has_clients and not model.embedder:
            builder.grammars.vocabulary()
        return builder

    def pinned(self) -> Self:
        """Returns the service as one request sees it: its weights stay until `unpin`."""
        view = copy.copy(self)
        view._pinned = self.versions.hold()
        return view

    def adapt(self, name: str, adapter: Adapter) -> None:
        """Gives a request's view an adapter, which it keeps even if that is unloaded."""
        assert self._pinned
        self._pinned, self.model_name = self._pinned.adapted(adapter), name

    def unpin(self) -> None:
        self.versions.release(self.engine)

    @property
    def model(self) -> Model:
        return (self._pinned or self.versions.current).model

    @property
    def engine(self) -> EngineHandle:
        return (self._pinned or self.versions.current).engine

    @property
    def builder(self) -> RequestBuilder:
        return (self._pinned or self.versions.current).builder

    @property
    def token_bytes(self) -> Callable[[int], bytes]:
        return self.model.tokenizer.cached_token_bytes

    @property
    def batcher(self) -> UpdateBatcher:
        return self._shared.batcher

    @property
    def num_queued(self) -> int:
        """Returns how many answers were accepted and are not finished."""
        return self._shared.num_queued

    @num_queued.setter
    def num_queued(self, count: int) -> None:
        self._shared.num_queued = count

    async def offload(self, share: Share, num_bytes: int, work: Callable[[], Result]) -> Result:
        """Runs `work` on a helper thread. `num_bytes` is its size, as if it were JSON."""
        jobs = [work]

        def run() -> Result:
            token = current_share.set(share)
            try:
                return jobs[0]()
            finally:
                current_share.reset(token)
                share.drop_scratch()

        future = next(pool for size, pool in self._pools.items() if num_bytes <= size).submit(run)
        share.hold()  # a job that has begun cannot be cancelled
        future.add_done_callback(lambda _: share.release())
        try:
            return await asyncio.wrap_future(future)
        finally:
            jobs.clear()  # a cancelled job stays in its pool's queue
            del future  # breaks a cycle through its traceback, which would keep the body

    def check_text_length(self, text: str) -> None:
        """Refuses a text that is too long to tokenise, or else takes the memory for that."""
        if len(text) > (limit := self._max_text_length):
            raise ContextError(
                f"a text has {len(text)} characters, and this server's limit is {limit} "
                "(--max-text-length)"
            )
        if share := current_share.get():
            share.need_scratch(costs.of_tokenising(text))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenises a text, which need not fit the context."""
        self.check_text_length(text)
        return self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def prompt_of(self, conversation: Conversation) -> list[int]:
        """Returns the prompt's token ids, which need not fit the context."""
        return ChatPrompt(self.model, conversation, self.check_text_length).ids

    def check_input_length(self, prompt: Sequence[int]) -> None:
        if (limit := self.settings.max_input_tokens) is not None and len(prompt) > limit:
            raise ContextError(
                f"the prompt has {len(prompt)} tokens, and this server's limit is {limit} "
                "(--max-input-tokens)"
            )

    def close(self) -> None:
        self.versions.close()
        self.store.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
