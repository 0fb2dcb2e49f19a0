"""The user's program as a flat graph of operations."""
