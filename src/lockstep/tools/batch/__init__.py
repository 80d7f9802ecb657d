"""Answers a file of requests in OpenAI's batch format. docs/batch.md describes both files."""
