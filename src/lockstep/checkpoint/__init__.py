"""Reads a model's files, from a folder or the hub, as settings and named tensors."""
