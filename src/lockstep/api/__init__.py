"""The Python API: checks requests, feeds the engine and builds answers from its updates."""
