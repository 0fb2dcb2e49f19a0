"""Random programs around one to three products, and the judge of their results."""

from tests.random_programs.builder import Program
from tests.random_programs.choices import Choose
from tests.random_programs.structures import generate, program
from tests.random_programs.verdict import compile_strictly, verify

__all__ = ["Choose", "Program", "compile_strictly", "generate", "program", "verify"]
