"""The steps that an operation runs on each panel of a matrix."""
