"""Runs engines in worker processes, and resumes their answers when one dies."""
