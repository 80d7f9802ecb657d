"""The OpenAI dialect, with vLLM's common extras."""
