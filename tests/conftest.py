import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import graphdl as gd
from graphdl.devices.claims import backend_for
from support import DEVICE, TESTS

# `make fuzz` sets FUZZ_EXAMPLES, for many unseeded examples in place of a few seeded ones.
FUZZ_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
settings.register_profile(
    "graphdl",
    max_examples=FUZZ_EXAMPLES or (8 if DEVICE == "cuda-host" else 25),
    derandomize=not FUZZ_EXAMPLES,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("graphdl")


CUDA_TESTS = TESTS / "backends" / "cuda"
BACKENDS = ["numpy", "llvm"] if DEVICE == "cpu" else ["cupy"]
collect_ignore = [CUDA_TESTS] if DEVICE == "cpu" else []
if DEVICE == "cuda-host":
    from support.cuda import host_cupy

    host_cupy.install()


def pytest_ignore_collect(collection_path, config):
    """A CUDA run by marker does not import the other files, whose packages a machine with a GPU may lack."""
    if DEVICE != "cpu" and config.option.markexpr and collection_path.match("test_*.py"):
        source = collection_path.read_text()
        if "mark.cuda_host" not in source and "mark.gpu" not in source:
            return True
    return None


def pytest_collection_modifyitems(items):
    if DEVICE != "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with gd.device(DEVICE.removesuffix("-host")):  # some tests make their layers on import
        return (yield)


def backend_on_cuda(devices, name, default_device):
    return backend_for(devices, "cupy" if name in ("numpy", "llvm") else name, default_device)


@pytest.fixture(autouse=True)
def on_the_device(request, monkeypatch):
    """Off the CPU, a test's tensors are made on the GPU, and CuPy stands in for any backend that it names."""
    if DEVICE == "cpu" or CUDA_TESTS in request.path.parents:
        yield
    else:
        for module in ("static", "variant"):
            monkeypatch.setattr(f"graphdl.jit.{module}.backend_for", backend_on_cuda)
        with gd.device("cuda"):
            yield
    assert DEVICE != "cuda-host" or not host_cupy.overruns, "a kernel wrote outside its arrays"


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A process that a shell started in the background ignores the signal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    gd.random.seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=["eager", *BACKENDS])
def run(request):
    """Wraps a function so that it runs eagerly, or compiled on one backend."""
    return lambda f: f if request.param == "eager" else gd.compile(f, backend=request.param)
