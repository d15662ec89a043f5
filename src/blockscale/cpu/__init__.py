"""Numba kernels over explicit vectors.

A panel is the part of a matrix that a thread holds in cache, as a tile is on a GPU. A step is a
compiled function that works on one panel, and a kernel runs a list of steps on every panel.
"""
