"""Translates llama.cpp's grammars into Lark that has the same language under llguidance's lexer."""
