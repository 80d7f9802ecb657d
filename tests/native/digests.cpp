// Prints a digest of many small models' answers for each instruction set that this CPU has or
// emulated.cpp supplies, or for the one that an argument names. It needs no Python, so that a
// cross-compiled copy can run under qemu; see scripts/test-kernels.
#include <cmath>
#include <cstdio>
#include <numeric>

#include "base/float_mode.h"
#include "base/floats.h"
#include "kernels/levels.h"
#include "ops/gguf_blocks.h"
#include "ops/program.h"

using namespace lockstep;

extern const Kernels kEmulatedKernels[2];

namespace {

// No size is a multiple of a vector, a panel or a block.
constexpr int kWidth = 168, kInner = 203, kVocab = 2101, kNumTokens = 300;
const std::vector<CacheLayer> kLayers{
    {0, 2, 28}, {0, 2, 28}, {0, 1, 28, false}, {0, 1, 24, false, 4}};

uint64_t state;
uint32_t next() { return static_cast<uint32_t>((state = state * 6364136223846793005 + 1) >> 33); }

// Some are denormal, which Arm and x86 can both be set to flush.
std::vector<float> floats(int count, float range) {
  std::vector<float> values(count);
  for (float& x : values) {
    x = static_cast<float>(static_cast<int>(next() % 20001) - 10000) * range * 1e-4f;
    if (next() % 97 == 0) x *= 1e-38f;
  }
  return values;
}

Matrix random_matrix(Runtime& runtime, Format format, int num_columns, int depth, Memory& storage) {
  storage = Memory(Matrix::packed_bytes(format, num_columns, depth));
  Matrix packed(format, num_columns, depth, {storage.data(), storage.num_bytes()});
  const Format stored = is_rotated(format)      ? Format::f32
                        : holds_bfloats(format) ? Format::bf16
                                                : format;
  const int64_t stride = is_gguf(format) ? gguf_row_bytes(format, depth) : depth;
  const std::vector<float> values = floats(num_columns * depth, 0.2f);
  std::vector<uint16_t> narrow;
  for (const float x : values) {
    // Any bytes make GGUF's blocks, so long as no scale has the top bit of its exponent.
    const uint32_t bits = format == Format::mxfp4 || format == Format::nvfp4 ? next() & 0x7f7f
                          : is_gguf(format)                                  ? next() & 0xbfff
                          : format == Format::f16                            ? to_half(x)
                                                                             : to_bits(x) >> 16;
    narrow.push_back(static_cast<uint16_t>(bits));
  }
  const auto bytes =
      stored == Format::f32 ? std::as_bytes(std::span(values)) : std::as_bytes(std::span(narrow));
  std::vector<int32_t> columns(num_columns);
  std::iota(columns.begin(), columns.end(), 0);
  if (scales_inputs(format)) {
    Rows sample(depth);
    sample.resize(3);
    for (int row = 0; row < 3; ++row) std::ranges::copy(floats(depth, 3), sample.row(row));
    packed.balance(sample);
  }
  packed.fill(runtime, {bytes.data(), stored, num_columns, stride, 1}, columns);
  return packed;
}

// Gives the first two columns the lowest and the highest levels. With a row of equal activations,
// they make the largest sums that a narrow accumulator can meet.
void make_extreme(const Matrix& matrix) {
  with_format(matrix.format(), [&]<Format format>(FormatTag<format>) {
    if constexpr (is_gguf(format)) {
      constexpr Layout layout = layout_of(format);
      Quads highest;
      highest.fill(((1u << layout.bits) - 1) * 0x01010101u);
      for (int k = 0; k < matrix.padded_depth(); k += kUnitSize) {
        std::byte* unit = const_cast<std::byte*>(matrix.panel(0)) + layout.unit_at(k);
        write_unit<layout.bits>({}, unit, 0);
        write_unit<layout.bits>(highest, unit, 1);
      }
    }
  });
}

// Bare products of every tile height and of many tiles, at depths that end on each kind of edge.
uint64_t digest_products(const Kernels& kernels, Format format, uint64_t hash) {
  Runtime runtime(kernels, 2);
  for (const int edge : {32, 128, 192, 256, 320, 512}) {
    const int depth = is_gguf(format) ? round_up(edge, gguf_block_size(format)) : edge;
    Memory storage;
    const Linear linear{random_matrix(runtime, format, 40, depth, storage), {}};
    make_extreme(linear.matrix);
    Rows input(depth), output(40);
    LinearScratch scratch;
    for (int height = 1; height < 80; height += height <= kMaxTileRows ? 1 : 50) {
      input.resize(height);
      output.resize(height);
      for (int row = 0; row < height; ++row) std::ranges::copy(floats(depth, 3), input.row(row));
      if (height > 1) std::fill_n(input.row(1), depth, height % 2 ? 127.0f : -127.0f);
      apply_linear(runtime, linear, input, 0, nullptr, output, scratch);
      for (int i = 0; i < height * 40; ++i) {
        const float sum = output.row(i / 40)[i % 40];
        require(std::isfinite(sum), "a NaN would hide a difference");
        hash = (hash ^ to_bits(sum)) * 0x100000001b3;
      }
    }
  }
  return hash;
}

class Model {
 public:
  Model(const Kernels& kernels, Format format, Activation activation, Format kv_format)
      : runtime_(kernels, 2), format_(format), program_(runtime_, kLayers, kv_format, 20) {
    const auto buffer = [this](int width) { return program_.add_buffer(width); };
    const int embedded = buffer(kWidth), normed = buffer(kWidth), qkv = buffer(280);
    const int mixed = buffer(kWidth), inner = buffer(kInner), summed = buffer(kWidth);
    const int scores = buffer(3), picked = buffer(kWidth);
    const Matrix embedding = matrix(kVocab, kWidth);
    program_.add_embedding(embedding, 0, kVocab, 1.5f, std::nullopt, embedded);
    const std::vector<float> gains = floats(kWidth, 2);  // arguments have no fixed order
    program_.add_norm(embedded, gains, floats(kWidth, 1), 1e-5f, kv_format == Format::f32,
                      std::nullopt, normed);
    program_.add_linear(normed, {matrix(280, kWidth), floats(280, 1)}, std::nullopt, qkv);
    program_.add_rotary(qkv, {6, 28, 0, {{1.0f, 0.3f, 0.01f}, 1.1f}});
    const int pooled = buffer(24), asking = buffer(72), chosen = buffer(68), latent = buffer(196);
    program_.add_take({{normed, 0, 2, 24}}, pooled);
    program_.add_rotary(pooled, {0, 24, 3});
    program_.add_take({{normed, 9, 1, 72}}, asking);
    program_.add_index(asking, 3, chosen);
    program_.add_attention(qkv, {6, 0, 0.2f, AttentionLayer::kNoWindow, {}, 0, 67, 4}, mixed, false,
                           chosen);
    program_.add_take({{mixed, 0, 1, kWidth}, {normed, 0, 1, 28}}, latent);
    program_.add_rotary(latent, {6, 28, 2});
    program_.add_attention(latent, {6, 2, 0.2f}, summed);
    program_.add_linear(summed, {matrix(280, kWidth), {}}, std::nullopt, qkv);
    const int window = kv_format == Format::f32 ? 2 : 37;
    const Rope no_rope;
    program_.add_rotary(qkv,
                        {6, 28, 1, no_rope, {floats(28, 2), floats(28, 2), floats(28, 2)}, 1e-5f});
    program_.add_attention(qkv, {6, 1, 0.2f, window, floats(6, 2)}, mixed);
    program_.add_linear(mixed, {matrix(416, kWidth), {}, activation, true}, std::nullopt, inner);
    program_.add_linear(inner, {matrix(101, kInner), {}}, embedded, summed);
    program_.add_linear(inner, {matrix(kWidth - 101, kInner), {}, activation, false, true, 101},
                        embedded, summed);
    program_.add_linear(summed, {matrix(3, kWidth), {}}, std::nullopt, scores);
    std::vector<Program::Mlp> mlps;
    for (int i = 0; i < 3; ++i) {
      const Linear up{matrix(64, kWidth), floats(64, 9), Activation::capped_silu, true};
      mlps.push_back({{up}, {matrix(kWidth, 30), {}}});
    }
    program_.add_mixture(summed, scores, mlps, {2, kv_format == Format::f32}, {0, 30}, {0, kWidth},
                         normed, mixed);
    const ScanShape heads{2, 4, 18, 24, kv_format == Format::f32, {0, 4}};
    const size_t ring = Convolution::state_floats(kWidth, 6);
    const bool is_mamba = format == Format::f16 || format == Format::q8;
    const std::vector<float> skips = floats(is_mamba ? 4 : 0, 1);
    const int num_gates = is_mamba ? 4 : 8, gates = buffer(num_gates), scanned = buffer(96),
              gated = buffer(96);
    program_.add_states(1, ring + Scan::state_floats(heads));
    program_.add_convolution(mixed, {floats(5 * kWidth, 1), kWidth, 2, activation, 0}, summed);
    program_.add_linear(mixed, {matrix(num_gates, kWidth), {}}, std::nullopt, gates);
    program_.add_scan(summed, gates, {heads, {-0.01f, -0.3f, -2, -9}, floats(4, 2), skips, ring},
                      scanned);
    program_.add_gate(scanned, scanned, Activation::tanh, std::nullopt, gated);
    program_.add_linear(gated, {matrix(kWidth, 96), {}}, mixed, summed);
    program_.add_selection(summed, picked);
    program_.set_head(picked, {embedding, {}}, kVocab);
  }

  // Steps of every tile height and then a long one. Each scores its first token and picks one.
  uint64_t digest(uint64_t hash) {
    SamplerOptions options[4];
    for (int i = 0; i < 4; ++i) {
      options[i].temperature = 0.6f * static_cast<float>(i);
      options[i].num_alternatives = 3;
      options[i].repetition_penalty = 1.2f;
    }
    options[2].top_p = options[2].typical_p = 0.8;
    options[3].top_k = 1500;
    options[3].processed_logprobs = true;
    std::vector<int32_t> tokens, pages(20);
    std::iota(pages.begin(), pages.end(), 0);
    for (int step = 1; std::ssize(tokens) < kNumTokens; ++step) {
      const int start = static_cast<int>(tokens.size());
      const int stop = step == 14 ? kNumTokens - 15 : start + (step > 14 ? 1 : step);
      while (std::ssize(tokens) < stop) tokens.push_back(static_cast<int32_t>(next() % kVocab));
      Segment segment{
          tokens, {pages},           start, stop, start, start + 1, least(start + 2, stop), 2,
          0,      &options[step % 4]};
      segment.state = {0, start, stop};
      for (const TokenScore& score : program_.step({&segment, 1}, {})) {
        require(std::isfinite(score.logprob), "a NaN would hide a difference");
        hash = (hash ^ score.token_id ^ uint64_t{to_bits(score.logprob)} << 20) * 0x100000001b3;
        for (const auto& [id, x] : score.alternatives)
          hash = (hash ^ id ^ to_bits(x)) * 0x100000001b3;
      }
    }
    return hash;
  }

 private:
  Matrix matrix(int num_columns, int depth) {
    return random_matrix(runtime_, format_, num_columns, depth, storage_.emplace_back());
  }

  Runtime runtime_;
  Format format_;
  Program program_;
  std::deque<Memory> storage_;
};

// Attention over a q8 cache, with two sizes of head, past the end of its first split.
uint64_t digest_levels(const Kernels& kernels, uint64_t hash) {
  Runtime runtime(kernels, 2);
  Program program(runtime, {{0, 2, 28}, {0, 1, 80}}, Format::q8, 70);
  Memory storage[2];
  const Matrix embedding = random_matrix(runtime, Format::f32, 500, 280, storage[0]);
  const int embedded = program.add_buffer(280), mixed = program.add_buffer(168);
  const int wide = program.add_buffer(240), last = program.add_buffer(80);
  const int picked = program.add_buffer(80);
  program.add_embedding(embedding, 0, 500, 20.0f, std::nullopt, embedded);
  program.add_rotary(embedded, {6, 28, 0, {{1.0f, 0.3f, 0.01f}, 1.1f}});
  program.add_attention(embedded, {6, 0, 0.2f}, mixed);
  program.add_take({{mixed, 0, 1, 168}, {mixed, 0, 1, 72}}, wide);
  program.add_rotary(wide, {1, 80, 1});
  program.add_attention(wide, {1, 1, 0.2f, 100, floats(1, 2)}, last);
  program.add_selection(last, picked);
  program.set_head(picked, {random_matrix(runtime, Format::f32, 500, 80, storage[1]), {}}, 500);
  std::vector<int32_t> tokens(1060), pages(70);
  std::iota(pages.begin(), pages.end(), 0);
  for (int32_t& token : tokens) token = static_cast<int32_t>(next() % 500);
  for (int start = 0, stop = 1; stop < 1060;
       start = stop, stop += stop == 7 ? 1000 : 1 + stop % 3) {
    Segment segment{tokens, {pages}, start, stop, start, stop, stop + 1, 0, 0, nullptr};
    for (const TokenScore& score : program.step({&segment, 1}, {})) {
      require(std::isfinite(score.logprob), "a NaN would hide a difference");
      hash = (hash ^ to_bits(score.logprob)) * 0x100000001b3;
    }
  }
  return hash;
}

void print_digest(const Kernels& kernels, const char* remark) {
  state = 1;
  uint64_t hash = 0;
  for (int i = 0; i < 5; ++i) {
    hash = Model(kernels, Format(i), Activation(i), Format(i % 2)).digest(hash);
  }
  for (int i = 0; i < kNumFormats; ++i) hash = digest_products(kernels, Format(i), hash);
  hash = digest_levels(kernels, hash);
  std::printf("%016llx %s%s\n", static_cast<unsigned long long>(hash), kernels.name, remark);
}

}  // namespace

int main(int num_arguments, char** arguments) {
  const FloatMode mode;
  if (num_arguments > 1) {
    print_digest(find_kernels(arguments[1]), "");
    return 0;
  }
  for (const Kernels* kernels : available_kernels()) print_digest(*kernels, "");
#if defined(__x86_64__)
  if (available_kernels().size() == 1) return 0;
  for (const Kernels& kernels : kEmulatedKernels) print_digest(kernels, ", emulated");
#endif
}
