"""What the import contracts cannot see."""

import re
from pathlib import Path

import graphdl as gd

ROOT = Path(__file__).parents[2]


def test_only_the_core_reads_flags():
    sources = [path for top in ("graphdl", "backends", "models") for path in (ROOT / top).rglob("*.py")]
    readers = {path.parent.name for path in sources if re.search(r"\._flags\b", path.read_text())}
    assert readers == {"core"}


def test_every_member_that_tensor_declares_is_attached():
    assert [name for name in gd.Tensor.__annotations__ if name not in vars(gd.Tensor)] == []
