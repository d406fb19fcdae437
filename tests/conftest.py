import os

import pytest
from hypothesis import HealthCheck, settings

import graphdl as gd

# `make fuzz` sets FUZZ_EXAMPLES, for many unseeded examples in place of a few seeded ones.
FUZZ_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
settings.register_profile(
    "graphdl",
    max_examples=FUZZ_EXAMPLES or 25,
    derandomize=not FUZZ_EXAMPLES,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("graphdl")


@pytest.fixture(autouse=True)
def seeded():
    gd.random.seed(0)


@pytest.fixture(params=["numpy", "llvm"])
def backend(request):
    return request.param


@pytest.fixture(params=["eager", "numpy", "llvm"])
def run(request):
    """Wraps a function so that it runs eagerly, or compiled on one backend."""
    return lambda f: f if request.param == "eager" else gd.compile(f, backend=request.param)
