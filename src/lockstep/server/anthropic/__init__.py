"""Anthropic's Messages API: content blocks to a conversation, and an answer to events."""
