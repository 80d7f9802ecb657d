"""Answers a prompt for each row of a table. docs/batch.md describes the files."""
