"""Arithmetic on tiles in registers. Nothing here touches memory."""
