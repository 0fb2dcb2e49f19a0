"""Random programs around matrix products, and the judge of their results."""

from tests.random_programs.choices import Choose
from tests.random_programs.families import FAMILIES, family_of, generate, program
from tests.random_programs.subject import Program
from tests.random_programs.verdict import InvariantError, verify

__all__ = [
    "FAMILIES", "Choose", "InvariantError", "Program", "family_of", "generate", "program", "verify",
]  # fmt: skip
