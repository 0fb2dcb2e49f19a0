import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The interpreters multiply small tiles.
_CACHE = tempfile.TemporaryDirectory(prefix="fusion-cache-")
os.environ["FUSION_CACHE_DIR"] = _CACHE.name

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)


def pytest_configure(config):
    # Under "auto" a fault in the library is only a warning, which no test may pass by.
    config.addinivalue_line("filterwarnings", "error::fusion.KernelBuildWarning")
    if jax.default_backend() == "gpu":  # A test of the planner must not depend on a stopwatch.
        os.environ.setdefault("FUSION_MEASURE", "0")


def pytest_addoption(parser):
    parser.addoption("--hlo-corpus", help="a folder of XLA's test modules, with their index.json")


@pytest.fixture(
    params=["triton", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mosaic", "auto"))]
)
def fuse(request):
    """`fusion.fuse` on each back end."""
    from tests.support.fusing import fusing_on  # It starts JAX, which must be configured first.

    with fusing_on(request.param) as fuse:
        yield fuse
