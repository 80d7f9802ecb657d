"""How llguidance is set up. Trial processes import this, so it imports little."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# No text has this byte, so llguidance takes a token that starts with it for a marker.
NOT_TEXT = b"\xff"

# They count work and not time, so they are the same on any machine. Those on a step are above
# llguidance's defaults, at which real schemas fail in the middle of an answer.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=1_000_000,
    max_grammar_size=500_000,
    step_lexer_fuel=2_500_000,
    step_max_items=300_000,
    max_items_in_row=16_000,
    max_lexer_states=50_000,
    verbose_errors=False,
)


class _Tokens:
    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = [*tokens, NOT_TEXT + b"the end"]
        self.eos_token_id = len(tokens)

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would tokenise a text."""
        return []


def index_tokens(tokens: list[bytes]) -> LLTokenizer:
    """Which ids end an answer differs by request, so the end is one more id, which no model has."""
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens)))


def compile_source(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Without the GIL. A failure is kept in the matcher."""
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
