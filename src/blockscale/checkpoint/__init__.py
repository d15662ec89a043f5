"""Reads model checkpoints for the command line. Nothing here is public."""
