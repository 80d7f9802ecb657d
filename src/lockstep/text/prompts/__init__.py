"""Turns a conversation into token ids."""
