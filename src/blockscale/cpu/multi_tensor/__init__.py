"""Scaling, norms and updates of lists. Each tensor is a matrix of one row."""
