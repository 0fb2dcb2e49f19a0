"""The contract as code."""
