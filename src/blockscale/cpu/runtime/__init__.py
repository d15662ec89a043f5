"""Compiles steps, caches them on disk, and runs them on threads."""
