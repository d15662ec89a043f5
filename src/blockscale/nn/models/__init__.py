"""Functions on a whole model: they convert, describe, load and save its layers."""
