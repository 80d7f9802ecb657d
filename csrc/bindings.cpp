// The Python module `lockstep._native`. src/lockstep/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>

#include "base/float_mode.h"
#include "ops/gguf_blocks.h"
#include "ops/limits.h"
#include "ops/program.h"
#include "ops/resize.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace lockstep {
namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// Every call that computes: other Python threads go on, and their rounding mode does not matter.
using Computing = nb::call_guard<nb::gil_scoped_release, FloatMode>;

template <class T>
std::span<T> span_of(const Vector<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
std::vector<T> copy_of(const Vector<const T>& array) {
  return {array.data(), array.data() + array.size()};
}

void bind_runtime(nb::module_& m) {
  m.def(
      "available_isas",
      [](std::string_view last) {
        std::vector<std::string_view> names;
        for (const Kernels* kernels : available_kernels(last)) names.push_back(kernels->name);
        return names;
      },
      "last"_a = "");
  m.def("allocate", [](size_t num_bytes) {
    auto* memory = new Memory(num_bytes);
    nb::capsule owner(memory, [](void* p) noexcept { delete static_cast<Memory*>(p); });
    return nb::ndarray<nb::numpy, uint8_t>(memory->data(), {num_bytes}, owner);
  });
  m.def("interleave_memory", Memory::interleave_over, "nodes"_a);
  struct StandardFloatMode {
    std::unique_ptr<FloatMode> scope;
  };
  nb::class_<StandardFloatMode>(m, "StandardFloatMode")
      .def(nb::init<>())
      .def("__enter__", [](StandardFloatMode& self) { self.scope = std::make_unique<FloatMode>(); })
      .def("__exit__", [](StandardFloatMode& self, nb::args) { self.scope.reset(); });
  nb::class_<Runtime>(m, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, std::string_view isa, int num_threads) {
            new (self) Runtime(find_kernels(isa), num_threads);
          },
          "isa"_a, "num_threads"_a)
      .def("measure_multiply_rate", measure_multiply_rate, "format"_a, Computing())
      .def(
          "measure_bandwidth",
          [](Runtime& runtime, const Vector<const uint8_t>& data, int num_streams) {
            const auto bytes = std::as_bytes(span_of(data));
            return measure_bandwidth(runtime, bytes.data(), bytes.size(), num_streams);
          },
          "data"_a, "num_streams"_a, Computing());
}

// The bytes are padded to whole words, and a last word says how many there are.
nb::bytes broadcast(RankGroup& group, const nb::bytes& data) {
  std::vector<int32_t> words((data.size() + 3) / 4);
  if (data.size() > 0) {
    require(std::in_range<int32_t>(data.size()), "a message is too long");
    std::memcpy(words.data(), data.data(), data.size());
    words.push_back(static_cast<int32_t>(data.size()));
  }
  {
    const nb::gil_scoped_release release;
    group.broadcast(words);
  }
  return nb::bytes(words.data(), words.empty() ? 0 : words.back());
}

void bind_ranks(nb::module_& m) {
  nb::class_<RankGroup>(m, "RankGroup")
      .def_ro_static("BYTES", &RankGroup::kBytes)
      .def(
          "__init__",
          [](RankGroup* self, const Vector<uint8_t>& memory, int rank, int size) {
            require(memory.size() == RankGroup::kBytes && 0 <= rank && rank < size, "wrong group");
            new (self) RankGroup(reinterpret_cast<std::byte*>(memory.data()), rank, size);
          },
          "memory"_a.noconvert(), "rank"_a, "size"_a, nb::keep_alive<1, 2>())
      .def("collect", &RankGroup::collect, "value"_a, Computing())
      .def("broadcast", broadcast, "data"_a)
      .def("abandon", &RankGroup::abandon);
  nb::class_<Columns>(m, "Columns").def(nb::init<int, int>(), "begin"_a, "end"_a);
}

using FloatRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// One bare product, for checking kernels. Returns the rows of its output end to end.
std::vector<float> multiply(const Matrix& matrix, Runtime& runtime, const FloatRows& rows) {
  require(std::cmp_equal(rows.shape(1), matrix.depth()), "wrong input width");
  Rows input(matrix.depth()), output(matrix.num_columns());
  input.resize(static_cast<int>(rows.shape(0)));
  output.resize(input.num_rows());
  for (int i = 0; i < input.num_rows(); ++i) std::copy_n(&rows(i, 0), input.width(), input.row(i));
  LinearScratch scratch;
  apply_linear(runtime, {matrix, {}}, input, 0, nullptr, output, scratch);
  std::vector<float> sums;
  for (int i = 0; i < output.num_rows(); ++i) {
    sums.insert(sums.end(), output.row(i), output.row(i) + output.width());
  }
  return sums;
}

using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void fill_apart(Matrix& matrix, Runtime& runtime, const ByteRows& levels, const ByteRows& scales,
                const Vector<const int32_t>& columns, float factor) {
  const Format format = matrix.format();
  const int row_bytes = matrix.depth() / 8 * layout_of(format).bits;
  require(
      scale_bytes_apart(format) > 0 && levels.shape(0) == scales.shape(0) &&
          std::cmp_equal(levels.shape(1), row_bytes) &&
          std::cmp_equal(scales.shape(1), matrix.depth() / kUnitSize * scale_bytes_apart(format)),
      "wrong source rows");
  matrix.fill(
      runtime,
      {reinterpret_cast<const std::byte*>(levels.data()), format, static_cast<int>(levels.shape(0)),
       row_bytes, 1, reinterpret_cast<const std::byte*>(scales.data()), factor},
      span_of(columns));
}

void decode(Format format, const ByteRows& rows,
            const nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& output) {
  const int depth = static_cast<int>(output.shape(1));
  require(is_gguf(format) && depth % gguf_block_size(format) == 0 &&
              rows.shape(0) == output.shape(0) && rows.shape(1) == gguf_row_bytes(format, depth),
          "wrong source rows");
  decode_rows({reinterpret_cast<const std::byte*>(rows.data()), format,
               static_cast<int>(rows.shape(0)), rows.stride(0), 1},
              depth, output.data());
}

void unpack(const Matrix& matrix, Runtime& runtime,
            const nb::ndarray<int8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>& values,
            const nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>& scales) {
  const Layout layout = layout_of(matrix.format());
  const int depth = static_cast<int>(scales.shape(1)) * layout.run;
  require(depth >= matrix.padded_depth() && depth % kBlockSize == 0 &&
              std::cmp_equal(values.shape(0), matrix.num_columns()) &&
              std::cmp_equal(values.shape(1), layout.bits > 4 ? depth : depth / 2) &&
              scales.shape(0) == 1u + layout.has_minimum && scales.shape(2) == values.shape(0),
          "wrong room for a matrix");
  matrix.unpack(runtime, depth, values.data(), scales.data());
}

std::vector<float> list_of(const float* values, int count) {
  return {values, values + (values ? count : 0)};
}

void bind_matrix(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("bf16x2", Format::bf16x2)
      .value("q8", Format::q8)
      .value("q6", Format::q6)
      .value("q4", Format::q4)
      .value("q8_0", Format::q8_0)
      .value("q4_0", Format::q4_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("mxfp4", Format::mxfp4)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("q3_k", Format::q3_k)
      .value("q2_k", Format::q2_k)
      .value("iq3_s", Format::iq3_s)
      .value("iq3_xxs", Format::iq3_xxs)
      .value("iq2_s", Format::iq2_s)
      .value("iq2_xs", Format::iq2_xs)
      .value("iq2_xxs", Format::iq2_xxs)
      .value("nvfp4", Format::nvfp4)
      .def_prop_ro("holds_floats", holds_floats)
      .def_prop_ro("scales_inputs", scales_inputs)
      .def_prop_ro("is_gguf", is_gguf)
      .def_prop_ro("run", [](Format x) { return layout_of(x).run; })
      .def_prop_ro("has_minimum", [](Format x) { return layout_of(x).has_minimum; })
      .def_prop_ro("has_binary_scales", [](Format x) { return layout_of(x).has_binary_scales; })
      .def_prop_ro("table", table_of);
  m.def("decode", decode, "format"_a, "rows"_a, "output"_a.noconvert(), Computing());
  nb::class_<Matrix>(m, "Matrix")
      .def_static("gguf_row_bytes", gguf_row_bytes, "format"_a, "depth"_a)
      .def_static("packed_bytes", Matrix::packed_bytes, "format"_a, "num_columns"_a, "depth"_a)
      .def(
          "__init__",
          [](Matrix* self, Format format, int num_columns, int depth,
             const Vector<uint8_t>& storage) {
            new (self) Matrix(format, num_columns, depth, std::as_writable_bytes(span_of(storage)));
          },
          "format"_a, "num_columns"_a, "depth"_a, "storage"_a.noconvert(), nb::keep_alive<1, 5>())
      .def(
          "fill",
          [](Matrix& self, Runtime& runtime,
             const nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>& source, Format format,
             const Vector<const int32_t>& columns, float factor) {
            const size_t itemsize = is_gguf(format) ? 1 : element_bytes(format);
            const size_t width =
                is_gguf(format) ? gguf_row_bytes(format, self.depth()) : self.depth();
            require(source.itemsize() == itemsize && source.shape(1) == width &&
                        (!is_gguf(format) || source.stride(1) == 1),
                    "wrong source rows");
            self.fill(runtime,
                      {static_cast<const std::byte*>(source.data()), format,
                       static_cast<int>(source.shape(0)), source.stride(0), source.stride(1),
                       nullptr, factor},
                      span_of(columns));
          },
          "runtime"_a, "source"_a, "format"_a, "columns"_a, "factor"_a = 1.0f, Computing())
      .def("shrink_from", &Matrix::shrink_from, "runtime"_a, "source"_a, Computing())
      .def("fill_apart", fill_apart, "runtime"_a, "levels"_a, "scales"_a, "columns"_a,
           "factor"_a = 1.0f, Computing())
      .def(
          "read_column",
          [](const Matrix& self, const Runtime& runtime, int column) {
            require(0 <= column && column < self.num_columns(), "no such column");
            std::vector<float> weights(self.padded_depth());
            self.read_column(runtime.kernels, column, weights.data());
            weights.resize(self.depth());
            return weights;
          },
          "runtime"_a, "column"_a, Computing())
      .def("unpack", unpack, "runtime"_a, "values"_a.noconvert(), "scales"_a.noconvert(),
           Computing())
      .def_prop_ro("input_centres",
                   [](const Matrix& x) { return list_of(x.input_centres(), x.depth()); })
      .def_prop_ro("input_scales",
                   [](const Matrix& x) { return list_of(x.input_scales(), x.depth()); })
      .def_prop_ro("output_offsets",
                   [](const Matrix& x) { return list_of(x.output_offsets(), x.num_columns()); })
      .def_prop_ro("output_scales",
                   [](const Matrix& x) { return list_of(x.output_scales(), x.num_columns()); })
      .def("multiply", multiply, "runtime"_a, "rows"_a, Computing());
}

auto sample_row(Sampler& sampler, float* logits, std::span<const int32_t> tokens,
                const SamplerOptions& options) {
  TokenScore score{0, 0,
                   std::vector<Alternative>(least(options.num_alternatives, sampler.vocab_size()))};
  sampler.sample(logits, tokens, options, nullptr, score);
  return std::pair(Alternative(score.token_id, score.logprob), score.alternatives);
}

void bind_sampler(nb::module_& m) {
  nb::class_<SamplerOptions>(m, "SamplerOptions")
      .def(nb::init<>())
      .def_rw("barred_pairs", &SamplerOptions::barred_pairs)
      .def_rw("logit_bias", &SamplerOptions::logit_bias)
      .def_rw("repetition_penalty", &SamplerOptions::repetition_penalty)
      .def_rw("frequency_penalty", &SamplerOptions::frequency_penalty)
      .def_rw("presence_penalty", &SamplerOptions::presence_penalty)
      .def_rw("share_penalty", &SamplerOptions::share_penalty)
      .def_rw("stop_token_ids", &SamplerOptions::stop_token_ids)
      .def_rw("min_tokens", &SamplerOptions::min_tokens)
      .def_rw("temperature", &SamplerOptions::temperature)
      .def_rw("top_k", &SamplerOptions::top_k)
      .def_rw("top_p", &SamplerOptions::top_p)
      .def_rw("top_p_decay", &SamplerOptions::top_p_decay)
      .def_rw("top_p_floor", &SamplerOptions::top_p_floor)
      .def_rw("top_p_exceeds", &SamplerOptions::top_p_exceeds)
      .def_rw("top_p_min_tokens", &SamplerOptions::top_p_min_tokens)
      .def_rw("min_p", &SamplerOptions::min_p)
      .def_rw("typical_p", &SamplerOptions::typical_p)
      .def_rw("seed", &SamplerOptions::seed)
      .def_rw("choice_index", &SamplerOptions::choice_index)
      .def_rw("num_prompt_tokens", &SamplerOptions::num_prompt_tokens)
      .def_rw("processed_logprobs", &SamplerOptions::processed_logprobs)
      .def_rw("num_alternatives", &SamplerOptions::num_alternatives);

  // For all that takes a row, a history and options.
  const auto on_row = [](auto method) {
    return [method](Sampler& self, const Vector<float>& logits, const Vector<const int32_t>& tokens,
                    const SamplerOptions& options) {
      require(std::ssize(span_of(logits)) == self.vocab_size(), "wrong number of logits");
      self.check(span_of(tokens), &options);
      return std::invoke(method, self, logits.data(), span_of(tokens), options);
    };
  };
  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, std::string_view isa, int vocab_size) {
            require(vocab_size > 0, "the vocabulary cannot be empty");
            new (self) Sampler(find_kernels(isa), vocab_size);
          },
          "isa"_a, "vocab_size"_a)
      .def("adjust", on_row(&Sampler::adjust), "logits"_a.noconvert(), "tokens"_a, "options"_a,
           Computing())
      .def("pick", on_row(&Sampler::pick), "logits"_a.noconvert(), "tokens"_a, "options"_a,
           Computing())
      .def("sample", on_row(sample_row), "logits"_a.noconvert(), "tokens"_a, "options"_a,
           Computing());
}

using Masks = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Reads the fields of `Segment` in lockstep/engine/plan.py by their names.
class SegmentReader {
 public:
  Segment read(nb::handle item, const SamplerOptions* sampler) {
    const nb::object scored = item.attr(scored_);
    Segment segment{
        .tokens = span_of(tokens_held_.emplace_back(get<Vector<const int32_t>>(item, tokens_))),
        .pages = get<decltype(Segment::pages)>(item, pages_),
        .start = get<int>(item, start_),
        .stop = get<int>(item, stop_),
        .num_stored = get<int>(item, num_stored_),
        .score_start = get<int>(scored, start_),
        .score_stop = get<int>(scored, stop_),
        .num_score_alternatives = get<int>(item, num_score_alternatives_),
        .num_drafts = get<int>(item, num_drafts_),
        .sampler = sampler,
        .is_long = get<bool>(item, is_long_),
        .second_start = get<int>(item, second_start_)};
    if (const nb::object use = item.attr(state_); !use.is_none()) {
      segment.state = {get<int>(use, slot_), get<int>(use, position_), get<int>(use, commit_),
                       get<Copies>(use, snapshots_)};
    }
    for (const auto& [start, height, width] : get<std::vector<std::array<int, 3>>>(item, spans_)) {
      segment.spans.push_back({start, height, width});
    }
    if (const auto masks = get<std::optional<Masks>>(item, masks_)) {
      require(masks->itemsize() == sizeof(uint32_t) && masks->size() > 0, "masks are 32-bit words");
      segment.masks = {static_cast<const uint32_t*>(masks->data()), masks->size()};
      masks_held_.push_back(*masks);
    }
    return segment;
  }

 private:
  template <class T>
  static T get(nb::handle item, nb::handle name) {
    return nb::cast<T>(item.attr(name));
  }
  // Python finds an interned name in its cache of a type's attributes.
  static nb::object name(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

  const nb::object tokens_ = name("tokens"), pages_ = name("pages"), start_ = name("start"),
                   stop_ = name("stop"), num_stored_ = name("num_stored"), scored_ = name("scored"),
                   num_score_alternatives_ = name("num_score_alternatives"),
                   num_drafts_ = name("num_drafts"), masks_ = name("masks"),
                   is_long_ = name("is_long"), state_ = name("state"), slot_ = name("slot"),
                   spans_ = name("spans"), position_ = name("position"), commit_ = name("commit"),
                   snapshots_ = name("snapshots"), second_start_ = name("second_start");
  // An array cannot grow while it is held here.
  std::vector<Vector<const int32_t>> tokens_held_;
  std::vector<Masks> masks_held_;
};

nb::list step(Program& program, nb::list items, nb::list samplers, Copies page_copies,
              Copies state_copies, const std::vector<int>& adapters) {
  require(items.size() == samplers.size(), "each segment needs a sampler or None");
  SegmentReader reader;
  std::vector<Segment> segments;
  for (size_t i = 0; i < items.size(); ++i) {
    segments.push_back(reader.read(items[i], nb::cast<const SamplerOptions*>(samplers[i])));
    if (!adapters.empty()) segments.back().adapter = adapters.at(i);
  }
  std::vector<TokenScore> scores;
  {
    const nb::gil_scoped_release release;
    const FloatMode mode;
    scores = program.step(segments, std::move(page_copies), std::move(state_copies));
  }
  nb::list results;
  for (const TokenScore& score : scores) {
    results.append(
        nb::make_tuple(score.token_id, score.logprob, nb::tuple(nb::cast(score.alternatives))));
  }
  return results;
}

template <class Byte>
using Image = nb::ndarray<Byte, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

template <class Byte>
Pixels<Byte> pixels_of(const Image<Byte>& image) {
  require(image.size() > 0, "an image cannot be empty");
  return {image.data(), static_cast<int>(image.shape(0)), static_cast<int>(image.shape(1))};
}

void bind_resize(nb::module_& m) {
  nb::enum_<Filter>(m, "Filter")
      .value("lanczos", Filter::lanczos)
      .value("bilinear", Filter::bilinear)
      .value("bicubic", Filter::bicubic);
  m.def(
      "resize",
      [](const Image<const uint8_t>& source, Filter filter, const Image<uint8_t>& target) {
        resize(pixels_of(source), filter, pixels_of(target));
      },
      "source"_a, "filter"_a, "target"_a.noconvert(), Computing());
}

void bind_program(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("identity", Activation::identity)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("capped_silu", Activation::capped_silu)
      .value("capped_plus_one", Activation::capped_plus_one)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("relu_squared", Activation::relu_squared)
      .def_prop_ro("beside_gate", beside_gate);
  nb::class_<CacheLayer>(m, "CacheLayer")
      .def(nb::init<int, int, int, bool, int>(), "group"_a, "num_heads"_a, "head_size"_a,
           "has_values"_a = true, "pool"_a = 1);
  m.def("page_bytes", KvCache::page_bytes, "layers"_a, "format"_a);
  using Floats = Vector<const float>;
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, const Matrix& matrix, const Floats& bias, Activation activation,
             bool gated, bool multiplies_residual, int first_column) {
            new (self)
                Linear{matrix, copy_of(bias), activation, gated, multiplies_residual, first_column};
          },
          "matrix"_a, "bias"_a, "activation"_a = Activation::identity, "gated"_a = false,
          "multiplies_residual"_a = false, "first_column"_a = 0, nb::keep_alive<1, 2>());
  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<Matrix, Matrix, int, std::vector<int>>(), "a"_a, "b"_a, "depth"_a,
           "first_inputs"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Rope>(m, "Rope")
      .def(nb::init<std::vector<float>, float, std::vector<float>>(), "frequencies"_a,
           "amplitude"_a, "long_frequencies"_a)
      .def_rw("axes", &Rope::axes)
      .def_rw("delay", &Rope::delay)
      .def_rw("query_growth", &Rope::query_growth)
      .def_rw("growth_period", &Rope::growth_period);
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<int, bool>(), "num_active"_a, "renormalizes"_a)
      .def_rw("gains", &Routing::gains)
      .def_rw("biases", &Routing::biases)
      .def_rw("epsilon", &Routing::epsilon);
  nb::class_<RotaryLayer>(m, "RotaryLayer")
      .def(nb::init<int, int, std::optional<int>>(), "num_heads"_a, "head_size"_a,
           "cache_layer"_a.none())
      .def_rw("rope", &RotaryLayer::rope)
      .def_rw("gains", &RotaryLayer::gains)
      .def_rw("epsilon", &RotaryLayer::epsilon);
  nb::class_<AttentionLayer>(m, "AttentionLayer")
      .def(nb::init<int, int, float>(), "num_heads"_a, "cache_layer"_a, "scale"_a)
      .def_rw("window", &AttentionLayer::window)
      .def_rw("sinks", &AttentionLayer::sinks)
      .def_rw("first_column", &AttentionLayer::first_column)
      .def_rw("num_selected", &AttentionLayer::num_selected)
      .def_rw("pool", &AttentionLayer::pool)
      .def_rw("sees_spans", &AttentionLayer::sees_spans)
      .def_rw("is_causal", &AttentionLayer::is_causal);
  nb::enum_<Pooling>(m, "Pooling")
      .value("first", Pooling::first)
      .value("last", Pooling::last)
      .value("mean", Pooling::mean)
      .value("max", Pooling::max);
  nb::enum_<Combination>(m, "Combination")
      .value("at_least", Combination::at_least)
      .value("at_most", Combination::at_most)
      .value("minus", Combination::minus)
      .value("times", Combination::times);
  nb::class_<Convolution>(m, "Convolution")
      .def_static("state_floats", Convolution::state_floats, "width"_a, "reach"_a)
      .def(
          "__init__",
          [](Convolution* self, const Floats& weights, int width, int dilation,
             Activation activation, size_t offset) {
            require(width > 0, "a convolution cannot be empty");
            new (self) Convolution(span_of(weights), width, dilation, activation, offset);
          },
          "weights"_a, "width"_a, "dilation"_a, "activation"_a, "offset"_a);
  nb::class_<ScanShape>(m, "ScanShape")
      .def(nb::init<int, int, int, int, bool, Columns>(), "num_key_heads"_a, "num_value_heads"_a,
           "key_size"_a, "value_size"_a, "is_tiled"_a, "heads"_a);
  nb::class_<Scan>(m, "Scan")
      .def_static("state_floats", Scan::state_floats, "shape"_a)
      .def(nb::init<const ScanShape&, std::vector<float>, std::vector<float>, std::vector<float>,
                    size_t>(),
           "shape"_a, "rates"_a, "biases"_a, "skips"_a, "offset"_a);
  nb::class_<Program::Piece>(m, "Piece")
      .def(nb::init<int, int, int, int>(), "input"_a, "first_column"_a, "step"_a, "count"_a);
  nb::class_<Program>(m, "Program")
      .def(nb::init<Runtime&, const std::vector<CacheLayer>&, Format, int, RankGroup*>(),
           "runtime"_a, "layers"_a, "kv_format"_a, "num_pages"_a, "group"_a.none() = nb::none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>())
      .def(nb::init<const Program*>(), "first"_a, nb::keep_alive<1, 2>())
      .def("add_states", &Program::add_states, "num_slots"_a, "slot_floats"_a)
      .def("stay_at_stored_keys", &Program::stay_at_stored_keys)
      .def("add_buffer", &Program::add_buffer, "width"_a)
      .def(
          "read_buffer",
          [](const Program& self, int index) {
            const Rows& rows = self.buffer(index);
            const size_t height = rows.num_rows(), width = rows.width();
            return nb::ndarray<nb::numpy, float>(rows.row(0), {height, width}, {},
                                                 {static_cast<int64_t>(rows.stride()), 1})
                .cast(nb::rv_policy::copy);
          },
          "index"_a)
      .def("add_embedding", &Program::add_embedding, "tokens"_a, "first_token"_a, "vocab_size"_a,
           "scale"_a, "positions"_a.none(), "output"_a, "types"_a.none() = nb::none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 8>())
      .def(
          "add_norm",
          [](Program& self, int input, const Floats& weight, const Floats& bias, float epsilon,
             bool centered, std::optional<int> residual, int output, int run) {
            self.add_norm(input, copy_of(weight), copy_of(bias), epsilon, centered, residual,
                          output, run);
          },
          "input"_a, "weight"_a, "bias"_a, "epsilon"_a, "centered"_a, "residual"_a.none(),
          "output"_a, "run"_a = 0)
      .def("add_linear", &Program::add_linear, "input"_a, "linear"_a, "residual"_a.none(),
           "output"_a, nb::keep_alive<1, 3>())
      .def("add_mixture", &Program::add_mixture, "input"_a, "scores"_a, "mlps"_a, "routing"_a,
           "inner_columns"_a, "output_columns"_a, "residual"_a.none(), "output"_a,
           nb::keep_alive<1, 4>())
      .def("add_scale", &Program::add_scale, "input"_a, "factor"_a, "residual"_a.none(), "output"_a)
      .def("add_input", &Program::add_input, "output"_a)
      .def(
          "set_input",
          [](Program& self, int index, const Floats& rows) {
            self.set_input(index, span_of(rows));
          },
          "index"_a, "rows"_a)
      .def("add_head_linears", &Program::add_head_linears, "input"_a, "linears"_a, "first_head"_a,
           "output"_a, nb::keep_alive<1, 3>())
      .def("add_take", &Program::add_take, "pieces"_a, "output"_a)
      .def("add_sum", &Program::add_sum, "input"_a, "output"_a)
      .def("add_match", &Program::add_match, "keys"_a, "queries"_a, "output"_a)
      .def("add_index", &Program::add_index, "queries"_a, "cache_layer"_a, "output"_a)
      .def("add_gate", &Program::add_gate, "input"_a, "gates"_a, "activation"_a,
           "residual"_a.none(), "output"_a)
      .def("add_convolution", &Program::add_convolution, "input"_a, "layer"_a, "output"_a)
      .def("add_scan", &Program::add_scan, "qkv"_a, "gates"_a, "layer"_a, "output"_a)
      .def("add_rotary", &Program::add_rotary, "qkv"_a, "settings"_a, "is_selected"_a = false)
      .def("add_attention", &Program::add_attention, "queries"_a, "settings"_a, "output"_a,
           "is_selected"_a = false, "selection"_a.none() = nb::none())
      .def("add_gather", &Program::add_gather, "buffer"_a, "own"_a)
      .def("add_selection", &Program::add_selection, "input"_a, "output"_a)
      .def("add_pooling", &Program::add_pooling, "input"_a, "pooling"_a, "output"_a)
      .def("set_head", &Program::set_head, "input"_a, "head"_a, "num_logits"_a, "scale"_a = 1.0f,
           nb::keep_alive<1, 3>())
      .def("add_image_rows", &Program::add_image_rows, "buffer"_a, "index"_a, "filler_id"_a)
      .def(
          "set_image_rows",
          [](Program& self, const Floats& rows) { self.set_image_rows(span_of(rows)); }, "rows"_a)
      .def("add_merge", &Program::add_merge, "input"_a, "side"_a, "output"_a)
      .def("add_combination", &Program::add_combination, "input"_a, "how"_a, "values"_a, "output"_a)
      .def("begin_image", &Program::begin_image, "height"_a, "width"_a, Computing())
      .def("advance", &Program::advance, Computing())
      .def("calibrate_with", &Program::calibrate_with, "fill"_a)
      .def("add_adapter", &Program::add_adapter, "number"_a, "products"_a)
      .def("remove_adapter", &Program::remove_adapter, "number"_a)
      .def("follow", &Program::follow, Computing())
      .def("step", step, "segments"_a, "samplers"_a, "page_copies"_a, "state_copies"_a = Copies(),
           "adapters"_a = std::vector<int>());
}

}  // namespace
}  // namespace lockstep

NB_MODULE(_native, m) {
  using namespace lockstep;
  // An engine that is still open when Python exits is not a leak worth a warning.
  nb::set_leak_warnings(false);
  m.attr("ARITHMETIC_VERSION") = kArithmeticVersion;
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("PANEL_COLUMNS") = kPanelColumns;
  m.attr("GROUP_SIZE") = kGroupSize;
  m.attr("MAX_TAPS") = kMaxTaps;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  bind_runtime(m);
  bind_ranks(m);
  bind_matrix(m);
  bind_sampler(m);
  bind_resize(m);
  bind_program(m);
}
