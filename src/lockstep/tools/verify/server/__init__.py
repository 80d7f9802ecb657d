"""Verifies any OpenAI-style server, as its client."""
