"""Arithmetic on vectors. Nothing here touches memory."""
