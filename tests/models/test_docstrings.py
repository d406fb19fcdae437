"""The examples in the docstrings of graphdl.models run, and shared descriptions reach each estimator."""

import doctest
import importlib
import inspect
import pkgutil
from dataclasses import dataclass

import pytest

from graphdl import models
from graphdl.models.base import docstrings

MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(models.__path__, "graphdl.models.")]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name.removeprefix("graphdl.models."))
def test_an_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {}  # a reader has only what the example imports
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example).failed


def test_every_public_name_and_method_has_a_docstring():
    families = [module for module in MODULES if hasattr(module, "__path__") and module is not models.base]
    public = {name: getattr(package, name) for package in [models, *families] for name in package.__all__}
    for name, kind in list(public.items()):
        for base in kind.__mro__ if inspect.isclass(kind) else ():
            members = vars(base) if base.__module__.startswith("graphdl.models") else ()
            public |= {f"{name}.{x}": getattr(kind, x) for x in members if x == x.strip("_")}  # not fitted attributes
    described = {name: x for name, x in public.items() if callable(x) or isinstance(x, property)}
    assert [name for name, x in described.items() if not inspect.getdoc(x)] == []


def test_the_nearest_description_wins_and_the_default_is_the_class_s_own():
    @dataclass
    class Base:
        """Not shown.

        Parameters
        ----------
        width : int
            From the base.

            In two paragraphs.
        mode : str
            Hidden.

        Attributes
        ----------
        n_outputs_
        """

        width: int = 1
        mode: str = "a"

    @dataclass
    class Model(Base):
        """Summary.

        Parameters
        ----------
        mode : {"a", "b"}
            Its own.

        Notes
        -----
        Kept.
        """

        width: int = 2
        verbose: bool = False

    assert docstrings.complete(Model).splitlines() == [
        *("Summary.", "", "Parameters", "----------"),
        *("width : int, default=2", "    From the base.", "", "    In two paragraphs."),
        *('mode : {"a", "b"}, default="a"', "    Its own."),
        *("verbose : bool, default=False", "    Whether to show a progress bar.", ""),
        *("Attributes", "----------", "n_outputs_ : int", "    The number of targets.", ""),
        *("Notes", "-----", "Kept."),
    ]
