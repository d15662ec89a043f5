"""Casts, decodes and maxima: each module checks, plans and runs one kind of call."""
