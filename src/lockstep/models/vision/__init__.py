"""The vision towers, and how a text model takes their rows."""
