"""Schemas, regexes and Lark, compiled and followed by llguidance."""
