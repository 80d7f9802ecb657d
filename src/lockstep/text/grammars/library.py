"""Sets up llguidance. The helper processes import this module, so it imports little."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# No text has this byte, so llguidance takes a token that starts with it for a special one.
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
        """Returns no tokens. llguidance would need them only to force text, which is off."""
        return []


def index_tokens(tokens: list[bytes]) -> LLTokenizer:
    """Indexes the tokens, with one extra id as EOS, since the real stop ids differ by request."""
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens)))


def compile_source(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Compiles a grammar without the GIL. A failure is kept in the matcher, and not raised."""
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
