"""The CPU back end: packs the weights and records the forward pass for the native module."""
