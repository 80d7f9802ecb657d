"""Requests, pages and the step loop. Nothing here knows of tensors or text."""
