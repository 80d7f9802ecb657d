"""The C++ module; see csrc/bindings.cpp."""

import enum
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from lockstep.engine.plan import Segment

ARITHMETIC_VERSION: int
PAGE_SIZE: int
PANEL_COLUMNS: int
MAX_HEAD_SIZE: int
GROUP_SIZE: int
MAX_TAPS: int

_Floats: TypeAlias = NDArray[np.float32]
_Ids: TypeAlias = NDArray[np.int32] | array[int]

def available_isas(last: str = "") -> list[str]:
    """Slowest first, and none after `last`. To list AMX is to ask the system for its tiles."""

def interleave_memory(nodes: Sequence[int]) -> None: ...
def allocate(num_bytes: int, /) -> NDArray[np.uint8]: ...

class StandardFloatMode:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Runtime:
    def __init__(self, isa: str, num_threads: int) -> None: ...
    def measure_multiply_rate(self, format: Format) -> float | None: ...
    def measure_bandwidth(self, data: NDArray[np.uint8], num_streams: int) -> float | None: ...

class RankGroup:
    BYTES: int
    def __init__(self, memory: NDArray[np.uint8], rank: int, size: int) -> None: ...
    def collect(self, value: int) -> list[int]: ...
    def broadcast(self, data: bytes) -> bytes: ...
    def abandon(self) -> None: ...

class Columns:
    def __init__(self, begin: int, end: int) -> None: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    bf16x2 = 3
    q8 = 4
    q6 = 5
    q4 = 6
    q8_0 = 7
    q4_0 = 8
    q4_1 = 9
    q5_0 = 10
    q5_1 = 11
    q4_k = 12
    q5_k = 13
    q6_k = 14
    mxfp4 = 15
    iq4_nl = 16
    iq4_xs = 17
    q3_k = 18
    q2_k = 19
    iq3_s = 20
    iq3_xxs = 21
    iq2_s = 22
    iq2_xs = 23
    iq2_xxs = 24
    nvfp4 = 25
    @property
    def holds_floats(self) -> bool: ...
    @property
    def is_gguf(self) -> bool: ...
    @property
    def run(self) -> int: ...
    @property
    def has_minimum(self) -> bool: ...
    @property
    def has_binary_scales(self) -> bool: ...
    @property
    def table(self) -> list[int]: ...
    @property
    def scales_inputs(self) -> bool: ...

def decode(format: Format, rows: NDArray[Any], output: _Floats) -> None: ...

class Matrix:
    @staticmethod
    def gguf_row_bytes(format: Format, depth: int) -> int: ...
    @staticmethod
    def packed_bytes(format: Format, num_columns: int, depth: int) -> int: ...
    def __init__(
        self, format: Format, num_columns: int, depth: int, storage: NDArray[np.uint8]
    ) -> None: ...
    def fill(
        self,
        runtime: Runtime,
        source: NDArray[Any],
        format: Format,
        columns: _Ids,
        factor: float = 1,
    ) -> None: ...
    def fill_apart(
        self,
        runtime: Runtime,
        levels: NDArray[Any],
        scales: NDArray[Any],
        columns: _Ids,
        factor: float = 1,
    ) -> None: ...
    def unpack(self, runtime: Runtime, values: NDArray[np.int8], scales: _Floats) -> None: ...
    input_centres: list[float]
    input_scales: list[float]
    output_offsets: list[float]
    output_scales: list[float]
    def shrink_from(self, runtime: Runtime, source: Matrix) -> None: ...
    def read_column(self, runtime: Runtime, column: int) -> list[float]: ...
    def multiply(self, runtime: Runtime, rows: _Floats) -> list[float]: ...

class SamplerOptions:
    barred_pairs: Sequence[tuple[int, int]]
    logit_bias: Sequence[tuple[int, float]]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    share_penalty: float
    stop_token_ids: Sequence[int]
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    top_p_decay: float
    top_p_floor: float
    top_p_exceeds: bool
    top_p_min_tokens: int
    min_p: float
    typical_p: float
    seed: int
    choice_index: int
    num_prompt_tokens: int
    num_alternatives: int
    processed_logprobs: bool

class Sampler:
    def __init__(self, isa: str, vocab_size: int) -> None: ...
    def adjust(self, logits: _Floats, tokens: _Ids, options: SamplerOptions) -> None: ...
    def pick(self, logits: _Floats, tokens: _Ids, options: SamplerOptions) -> int: ...
    def sample(
        self, logits: _Floats, tokens: _Ids, options: SamplerOptions
    ) -> tuple[tuple[int, float], list[tuple[int, float]]]: ...

class Activation(enum.Enum):
    identity = 0
    relu = 1
    silu = 2
    gelu = 3
    gelu_tanh = 4
    quick_gelu = 5
    capped_silu = 6
    capped_plus_one = 7
    sigmoid = 8
    tanh = 9
    relu_squared = 10
    @property
    def beside_gate(self) -> Activation: ...

class Linear:
    def __init__(
        self,
        matrix: Matrix,
        bias: _Floats,
        activation: Activation = ...,
        gated: bool = False,
        multiplies_residual: bool = False,
        first_column: int = 0,
    ) -> None: ...

class LowRank:
    def __init__(self, a: Matrix, b: Matrix, depth: int, first_inputs: Sequence[int]) -> None: ...

class Rope:
    axes: Sequence[int]
    delay: int
    query_growth: float
    growth_period: int
    def __init__(
        self, frequencies: Sequence[float], amplitude: float, long_frequencies: Sequence[float]
    ) -> None: ...

class Routing:
    gains: Sequence[float]
    biases: Sequence[float]
    epsilon: float
    def __init__(self, num_active: int, renormalizes: bool) -> None: ...

class RotaryLayer:
    rope: Rope
    gains: Sequence[Sequence[float]]
    epsilon: float
    def __init__(self, num_heads: int, head_size: int, cache_layer: int | None) -> None: ...

class AttentionLayer:
    window: int
    sinks: Sequence[float]
    first_column: int
    num_selected: int
    pool: int
    is_causal: bool
    sees_spans: bool
    def __init__(self, num_heads: int, cache_layer: int, scale: float) -> None: ...

class Combination(enum.Enum):
    at_least = 0
    at_most = 1
    minus = 2
    times = 3

class Filter(enum.Enum):
    lanczos = 0
    bilinear = 1
    bicubic = 2

def resize(source: NDArray[np.uint8], filter: Filter, target: NDArray[np.uint8]) -> None: ...

class CacheLayer:
    def __init__(
        self, group: int, num_heads: int, head_size: int, has_values: bool = True, pool: int = 1
    ) -> None: ...

def page_bytes(layers: Sequence[CacheLayer], format: Format) -> int: ...

class Convolution:
    @staticmethod
    def state_floats(width: int, reach: int) -> int: ...
    def __init__(
        self, weights: _Floats, width: int, dilation: int, activation: Activation, offset: int
    ) -> None: ...

class ScanShape:
    def __init__(
        self,
        num_key_heads: int,
        num_value_heads: int,
        key_size: int,
        value_size: int,
        is_tiled: bool,
        heads: Columns,
    ) -> None: ...

class Scan:
    @staticmethod
    def state_floats(shape: ScanShape) -> int: ...
    def __init__(
        self,
        shape: ScanShape,
        rates: Sequence[float],
        biases: Sequence[float],
        skips: Sequence[float],
        offset: int,
    ) -> None: ...

class Piece:
    def __init__(self, input: int, first_column: int, step: int, count: int) -> None: ...

class Pooling(enum.Enum):
    first = 0
    last = 1
    mean = 2
    max = 3

class Program:
    @overload
    def __init__(self, first: Program) -> None: ...
    @overload
    def __init__(
        self,
        runtime: Runtime,
        layers: Sequence[CacheLayer],
        kv_format: Format,
        num_pages: int,
        group: RankGroup | None = None,
    ) -> None: ...
    def add_states(self, num_slots: int, slot_floats: int) -> None: ...
    def stay_at_stored_keys(self) -> None: ...
    def add_buffer(self, width: int) -> int: ...
    def read_buffer(self, index: int) -> NDArray[np.float32]: ...
    def add_embedding(
        self,
        tokens: Matrix,
        first_token: int,
        vocab_size: int,
        scale: float,
        positions: Matrix | None,
        output: int,
        types: Matrix | None = None,
    ) -> None: ...
    def add_norm(
        self,
        input: int,
        weight: _Floats,
        bias: _Floats,
        epsilon: float,
        centered: bool,
        residual: int | None,
        output: int,
        run: int = 0,
    ) -> None: ...
    def add_linear(self, input: int, linear: Linear, residual: int | None, output: int) -> None: ...
    def add_mixture(
        self,
        input: int,
        scores: int,
        mlps: Sequence[tuple[Sequence[Linear], Linear]],
        routing: Routing,
        inner_columns: Columns,
        output_columns: Columns,
        residual: int | None,
        output: int,
    ) -> None: ...
    def add_scale(self, input: int, factor: float, residual: int | None, output: int) -> None: ...
    def add_input(self, output: int) -> None: ...
    def set_input(self, index: int, rows: _Floats) -> None: ...
    def add_head_linears(
        self, input: int, linears: Sequence[Linear], first_head: int, output: int
    ) -> None: ...
    def add_take(self, pieces: Sequence[Piece], output: int) -> None: ...
    def add_sum(self, input: int, output: int) -> None: ...
    def add_match(self, keys: int, queries: int, output: int) -> None: ...
    def add_index(self, queries: int, cache_layer: int, output: int) -> None: ...
    def add_gate(
        self, input: int, gates: int, activation: Activation, residual: int | None, output: int
    ) -> None: ...
    def add_convolution(self, input: int, layer: Convolution, output: int) -> None: ...
    def add_scan(self, qkv: int, gates: int, layer: Scan, output: int) -> None: ...
    def add_rotary(self, qkv: int, settings: RotaryLayer, is_selected: bool = False) -> None: ...
    def add_attention(
        self,
        queries: int,
        settings: AttentionLayer,
        output: int,
        is_selected: bool = False,
        selection: int | None = None,
    ) -> None: ...
    def add_gather(self, buffer: int, own: Columns) -> None: ...
    def add_selection(self, input: int, output: int) -> None: ...
    def add_pooling(self, input: int, pooling: Pooling, output: int) -> None: ...
    def set_head(self, input: int, head: Linear, num_logits: int, scale: float = 1) -> None: ...
    def add_image_rows(self, buffer: int, index: int, filler_id: int) -> None: ...
    def set_image_rows(self, rows: _Floats) -> None: ...
    def add_merge(self, input: int, side: int, output: int) -> None: ...
    def add_combination(
        self, input: int, how: Combination, values: Sequence[float], output: int
    ) -> None: ...
    def begin_image(self, height: int, width: int) -> None: ...
    def advance(self) -> bool: ...
    def calibrate_with(self, fill: Callable[[int], None]) -> None: ...
    def add_adapter(self, number: int, products: dict[int, LowRank]) -> None: ...
    def remove_adapter(self, number: int) -> None: ...
    def follow(self) -> bool: ...
    def step(
        self,
        segments: list[Segment],
        samplers: list[SamplerOptions | None],
        page_copies: Sequence[tuple[int, int]],
        state_copies: Sequence[tuple[int, int]] = ...,
        adapters: Sequence[int] = ...,
    ) -> list[tuple[int, float, tuple[tuple[int, float], ...]]]: ...
