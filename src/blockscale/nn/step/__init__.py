"""The forward and backward pass of a layer: its casts and its GEMMs, planned once."""
