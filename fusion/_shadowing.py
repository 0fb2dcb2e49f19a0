"""Fails early, and clearly, when another module hides one of this distribution's packages.

`analysis` is a likely name for a user's own script, and a script's folder comes first on
`sys.path`. Without this check, importing `fusion` would run that script and then fail on some
missing name.
"""

import importlib.util
import sys
from pathlib import Path

_SIBLINGS = ("analysis", "pallas_kernels")


def _origin(name: str) -> str | None:
    """The file that `import name` would give, found without running it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _check(name: str) -> None:
    ours = Path(__file__).parent.parent / name / "__init__.py"
    found = _origin(name)
    if found is not None and Path(found).resolve() != ours.resolve():
        raise ImportError(
            f"{found} shadows the package {name!r} of jax-gemm-fusion, at {ours.parent}. "
            "Rename it, or take its folder off sys.path (`python -P` leaves out the script's).",
            name=name,
            path=found,
        )


for _name in _SIBLINGS:
    _check(_name)
