"""Checks logged answers against the model. docs/verify.md describes the files and verdicts."""
