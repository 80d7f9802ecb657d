"""Schemas, regexes, Lark and GBNF, compiled and followed by llguidance."""
