"""Engines in other processes, and the stream that carries their tokens."""
