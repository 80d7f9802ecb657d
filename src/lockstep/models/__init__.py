"""Model families. Each is a function that reads a config and builds a graph from shared blocks."""
