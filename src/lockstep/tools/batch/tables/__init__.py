"""Answers a prompt for each row of a table. docs/tables.md describes the files."""
