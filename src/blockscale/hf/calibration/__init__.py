"""Rounds a checkpoint's weights, and finds the scales of its inputs, by running it on text."""
