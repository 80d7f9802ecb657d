"""Tokenizers, from each kind of file that holds one."""
