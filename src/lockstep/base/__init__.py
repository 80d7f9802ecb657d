"""Holds what every layer may use: errors, checks, options, files, processes and the machine."""
