"""Verifies a model on Lockstep's own engine."""
