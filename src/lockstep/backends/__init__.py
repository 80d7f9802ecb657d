"""What runs the engine's plans."""
