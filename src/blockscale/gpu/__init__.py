"""Triton kernels for sm_80 to sm_120.

Triton reads a function's source when it is defined, so `ops` imports a module for its first job.
"""
