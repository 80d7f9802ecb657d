"""From token ids to reasoning, text and calls, and the grammar of each format."""
