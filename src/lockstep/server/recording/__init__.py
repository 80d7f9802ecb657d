"""Keeps live requests and their answers as the two files of a batch. See docs/verify.md."""
