"""Converts between text and token ids: tokenizers, chat templates, parsers and grammars."""
