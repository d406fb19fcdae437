"""What the tests share: data, oracles, stand-ins, and the scripts that run in a process of their own."""

import os
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
FIXTURES = TESTS / "fixtures"

# `make test-gpu` sets "cuda", and `make test-cuda-host` sets "cuda-host", which puts a stand-in in CuPy's place.
DEVICE = os.environ.get("GRAPHDL_TEST_DEVICE", "cpu")
