"""The page at `/ui`. It is a client like any other, of the public routes."""
