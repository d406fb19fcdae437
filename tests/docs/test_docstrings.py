"""Every public name of the engine has a docstring that explains its arguments, and the examples in them run."""

import doctest
import importlib
import inspect
import pkgutil
import re

import numpy as np
import pytest
import scipy.special

import graphdl as gd
from graphdl import nn, optim
from support import ROOT

NAMESPACES = [gd, gd.checkpoint, gd.linalg, gd.random, nn, nn.init, optim, optim.lr_scheduler]
NAMESAKES = {gd: (np, scipy.special), gd.linalg: (np.linalg,), gd.Tensor: (np.ndarray, np)}
"""A function of the same name there has the same arguments, so one sentence will do."""

MODULES = [x.name for x in pkgutil.walk_packages([str(ROOT / "graphdl")], "graphdl.")]
WITH_EXAMPLES = [x for x in [gd, *map(importlib.import_module, MODULES)] if ">>>" in inspect.getsource(x)]


def public_names():
    """Each function, class, method and property, with its name and the namespace or class that holds it."""
    for namespace in NAMESPACES:
        for name in namespace.__all__:
            x = getattr(namespace, name)
            if callable(x):
                yield namespace, name, x
            for base in x.__mro__ if inspect.isclass(x) else ():
                members = vars(base) if base.__module__.startswith("graphdl.") else ()
                for member in (member for member in members if not member.startswith("_")):
                    if inspect.isroutine(found := getattr(x, member)) or isinstance(found, property):
                        yield (gd.Tensor if base is gd.Tensor else x), member, found


def listed_arguments(doc):
    """The names in the Parameters section."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w+\n-+\n|\Z)", doc, flags=re.M | re.S)
    heads = re.findall(r"^(\S.*?)(?: : .*)?$", section[1], flags=re.M) if section else []
    return {name.strip(" *") for head in heads for name in head.split(",")}


def faults_of(x, has_namesake=False):
    doc = inspect.cleandoc(x.__doc__ or "") if inspect.isclass(x) else inspect.getdoc(x)
    if not doc:
        return ["has no docstring"]
    if isinstance(x, property) or has_namesake or (inspect.isclass(x) and issubclass(x, Exception)):
        return []
    parameters = inspect.signature(x.__init__ if inspect.isclass(x) else x).parameters
    listed = listed_arguments(doc)
    wanted = {name for name, p in parameters.items() if p.default is not p.empty}
    explained = listed | set(re.findall(r"`(\w+)`", doc))
    unexplained = [f"does not explain {name}" for name in sorted(wanted - explained)]
    return unexplained + [f"has no argument {name}" for name in sorted(listed - parameters.keys())]


def test_every_public_name_is_explained():
    faults = {
        f"{owner.__name__}.{name} {fault}"
        for owner, name, x in public_names()
        if x is not gd.Tensor  # users do not call its constructor
        for fault in faults_of(x, any(hasattr(home, name) for home in NAMESAKES.get(owner, ())))
    }
    assert not faults, "\n".join(sorted(faults))


def test_a_missing_and_a_stale_argument_are_noticed():
    def function(x, axis=0, scale=1, shift=0):
        """Uses `axis`.

        Parameters
        ----------
        scale, offset : float
            Two numbers.

        Returns
        -------
        shift : float
        """

    assert faults_of(function) == ["does not explain shift", "has no argument offset"]
    assert faults_of(lambda x: x) == ["has no docstring"]


@pytest.mark.parametrize("module", WITH_EXAMPLES, ids=lambda module: module.__name__)
def test_the_examples_of_a_module_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gd": gd, "nn": nn, "np": np, "optim": optim}
    failed, attempted = doctest.testmod(module, globs=names, optionflags=doctest.ELLIPSIS)
    assert attempted and not failed
