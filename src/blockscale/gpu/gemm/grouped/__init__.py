"""Products of groups of tokens, whose sizes only the device knows."""
