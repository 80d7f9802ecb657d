"""Loads a tokenizer from each kind of file that holds one."""
