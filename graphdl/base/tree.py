"""Nested tuples, lists and dicts as a flat list of leaves and a hashable structure."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Structure = Any
LEAF = "*"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """None is structure, not a leaf."""
    leaves: list[Any] = []
    return leaves, _structure(tree, leaves)


def _structure(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([_structure(item, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([_structure(item, leaves) for item in tree.values()])
    if tree is None:
        return None
    leaves.append(tree)
    return LEAF


def flatten_like(tree: Any, like: Structure) -> tuple[list[Any], Structure]:
    """`flatten`, but a dict that has the keys of its counterpart in `like` takes on their order."""
    leaves, structure = flatten(tree)
    return (leaves, structure) if structure == like else flatten(_reordered(tree, like))


def _reordered(tree: Any, like: Structure) -> Any:
    if like is None or like is LEAF:
        return tree
    kind, keys, children = like
    if keys is not None and type(tree) in (dict, OrderedDict) and tree.keys() == set(keys):
        return kind((key, _reordered(tree[key], child)) for key, child in zip(keys, children))
    if keys is None and type(tree) is kind and len(tree) == len(children):
        return unflatten((kind, None, (LEAF,) * len(tree)), map(_reordered, tree, children))
    return tree


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, items))
    return kind(items) if kind is tuple or kind is list else kind._make(items)


def replaced(structure: Structure, leaves: Sequence[Any], places: Iterable[int], values: Iterable[Any]) -> Any:
    """The tree of these leaves, with `values` at some of their `places`."""
    return unflatten(structure, (dict(enumerate(leaves)) | dict(zip(places, values))).values())


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
