"""The frames of the token stream, and its client."""
