"""A model's files, from a folder or the hub: settings and named tensors."""
