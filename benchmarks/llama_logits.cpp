// llama_logits MODEL THREADS f16|q8 COUNT OUTPUT ID...: writes llama.cpp's logits for the last
// COUNT tokens as fp32, with that type of KV cache.
#include <llama.h>

#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
  constexpr int kFirstId = 6;
  const int num_tokens = argc - kFirstId;
  if (num_tokens < 1) return 2;
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = num_tokens;
  params.n_threads = params.n_threads_batch = std::atoi(argv[2]);
  if (argv[3][0] == 'q') params.type_k = params.type_v = GGML_TYPE_Q8_0;
  const int first = num_tokens - std::atoi(argv[4]);
  llama_context* context = llama_init_from_model(model, params);
  if (!context) return 1;

  llama_batch batch = llama_batch_init(num_tokens, 0, 1);
  batch.n_tokens = num_tokens;
  for (int i = 0; i < num_tokens; ++i) {
    batch.token[i] = std::atoi(argv[kFirstId + i]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = i >= first;
  }
  if (llama_decode(context, batch) != 0) return 1;

  const size_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::FILE* output = std::fopen(argv[5], "wb");
  if (!output) return 1;
  for (int i = first; i < num_tokens; ++i) {
    const float* row = llama_get_logits_ith(context, i);
    if (std::fwrite(row, sizeof(float), vocab_size, output) != vocab_size) return 1;
  }
  return std::fclose(output) != 0;
}
