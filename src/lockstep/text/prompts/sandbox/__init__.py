"""Runs a chat template, which is a program from a stranger, within counted limits."""
