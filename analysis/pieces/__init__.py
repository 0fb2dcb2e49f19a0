"""Runs the work around a huge product in pieces of rows, so that its result is never stored whole.

A chain keeps such a result in registers, but only if the products beside it are narrow. A loss
over a large vocabulary has wide ones, and becomes a loop whose body is planned like any other.
"""
