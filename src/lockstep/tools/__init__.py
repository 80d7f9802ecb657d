"""The jobs beside serving: batches, audits, verification and benchmarks."""
