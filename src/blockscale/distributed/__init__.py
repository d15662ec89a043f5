"""What spans ranks: maxima over a process group, and the shards of a tensor."""
