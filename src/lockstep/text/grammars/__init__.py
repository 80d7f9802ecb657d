"""Compiles schemas, regexes, Lark and GBNF with llguidance, and masks tokens by them."""
