"""Checks logged answers against the model. docs/audit.md describes the files and verdicts."""
