"""Between text and token ids: tokenizers, chat templates, detokenising and stop strings."""
