"""GGUF as a map: its metadata become a family's config, and its tensors that family's weights."""
