"""Engines in other processes, and answers that outlast them."""
