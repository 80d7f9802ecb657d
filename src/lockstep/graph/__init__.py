"""A model as a graph of ops, and the passes that take it from a family to a back end."""
