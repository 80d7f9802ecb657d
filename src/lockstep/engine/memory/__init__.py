"""The KV cache as the scheduler sees it: who holds which page, and the prefix cache."""
