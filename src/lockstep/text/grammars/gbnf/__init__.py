"""llama.cpp's grammars, written as Lark that has the same language under llguidance's lexer."""
