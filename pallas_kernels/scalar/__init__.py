"""Arithmetic on one element: basic operations, number formats, and their NumPy forms."""
