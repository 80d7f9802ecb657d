"""The HTTP server: one engine behind the OpenAI, TGI and Megatron dialects."""
