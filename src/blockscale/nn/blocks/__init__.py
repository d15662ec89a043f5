"""Recognises the norms, MLPs and projections of a model, and runs them fused."""
