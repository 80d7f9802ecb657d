"""Knows which token ids are not text, and makes pictures and speech of them."""
