"""Parses answers into reasoning, text and tool calls, and builds each format's grammar."""
