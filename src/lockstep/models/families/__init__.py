"""A file for each family. Each lists its `FAMILIES`, and is found by being here."""
