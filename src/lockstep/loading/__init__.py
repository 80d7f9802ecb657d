"""Turns a model's name and the options into a checked model, a back end and an engine."""
