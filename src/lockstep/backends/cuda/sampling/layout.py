"""What the host and the sampler's kernels agree on."""

import triton.language as tl

# A row's record, in 64-bit words: integers, then doubles. The first two are addresses, so that a
# captured graph can reach data of any size.
EXTRAS = tl.constexpr(0)  # int32s: barred pairs, (id, bias) pairs, stop ids, mask, earlier tokens
ALTERNATIVES = tl.constexpr(1)  # room for (id, logprob) pairs
FLAGS = tl.constexpr(2)
NUM_ALTERNATIVES = tl.constexpr(3)
SUBJECT = tl.constexpr(4)  # the token to score, or the hash of all tokens but the last
NUM_TOKENS = tl.constexpr(5)
NUM_STOPS = tl.constexpr(6)
TOP_P = tl.constexpr(7)
# From here on, they are the same for all of a sequence's picks.
NUM_BARRED = tl.constexpr(8)
NUM_BIASES = tl.constexpr(9)
NUM_PROMPT_TOKENS = tl.constexpr(10)
TOP_K = tl.constexpr(11)
TOP_P_MIN_TOKENS = tl.constexpr(12)
TEMPERATURE = tl.constexpr(13)  # 1 for a greedy pick
MIN_P = tl.constexpr(14)
TYPICAL_P = tl.constexpr(15)
REPETITION_PENALTY = tl.constexpr(16)
FREQUENCY_PENALTY = tl.constexpr(17)
PRESENCE_PENALTY = tl.constexpr(18)
SHARE_PENALTY = tl.constexpr(19)
RECORD_WORDS = tl.constexpr(20)

# Its flags. A row with none is padding.
USED = tl.constexpr(1)
PICKED = tl.constexpr(2)
EDITED = tl.constexpr(4)  # it is drawn from a copy of its logits
MASKED = tl.constexpr(8)
PENALIZED = tl.constexpr(16)
NOISY = tl.constexpr(32)
TRUNCATED = tl.constexpr(64)
TOP_P_EXCEEDS = tl.constexpr(128)
PROCESSED = tl.constexpr(256)

# A program takes one of the blocks that the CPU sums apart, and notes each group's best token.
BLOCK = tl.constexpr(2048)
GROUP = tl.constexpr(128)

# A summary of a row is these arrays of words, each as long as the row has blocks, rounded up to a
# power of two. The last has a word for each group.
TOTALS = tl.constexpr(0)  # of the weights, as a double
RESULTS = tl.constexpr(1)  # the best weight / noise, as a double
WINNERS = tl.constexpr(2)  # the token that has it
BLOCK_BESTS = tl.constexpr(3)  # these two are keys, in which a NaN counts as infinity
GROUP_BESTS = tl.constexpr(4)
SUMMARY_ARRAYS = tl.constexpr(GROUP_BESTS.value + BLOCK.value // GROUP.value)

# What truncation notes of a row, in words.
NUM_CANDIDATES = tl.constexpr(0)
TOTAL_MASS = tl.constexpr(1)
CUTOFF = tl.constexpr(2)  # the last key of a logit that top-k keeps
NUCLEUS_CUTOFF = tl.constexpr(3)  # the last key of a weight that top-p keeps
TYPICAL_CUTOFF = tl.constexpr(4)
MEAN_LOG_WEIGHT = tl.constexpr(5)
NOTE_WORDS = tl.constexpr(8)

# A key orders tokens by a float and then by id: the greater key comes first.
ID_BITS = tl.constexpr(22)
NO_KEY = tl.constexpr(-0x7F800000 << ID_BITS.value)  # that of -inf, after every id
MAX_VOCAB_SIZE = (1 << ID_BITS.value) - BLOCK.value
