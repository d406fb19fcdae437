"""Tree: a phrase with a label and children. Nothing here recurses, so a tree may have any depth."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

# Only ASCII space separates: treebanks hold words such as "8 1/2" with a no-break space.
_TOKEN = re.compile(r"\([^()\s]*|\)|[^()\s]+", re.ASCII)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Tree:
    """A phrase, as `TreeClassifier` takes it.

    Parameters
    ----------
    label : object
        The phrase's class, or None.
    children : iterable of Tree or str
        Its parts from left to right: words and other trees.

    Examples
    --------
    >>> from graphdl.models.sequences import Tree
    >>> Tree(3, [Tree(2, ["a"]), "gem"]) == Tree.parse("(3 (2 a) gem)")
    True
    """

    __slots__ = ("children", "label")

    def __init__(self, label: Any, children: Iterable[Tree | str]) -> None:
        self.label = label
        self.children = (children,) if isinstance(children, str) else tuple(children)
        for child in self.children:
            if not isinstance(child, Tree | str):
                raise ValueError(f"a tree holds words and trees, not the {type(child).__name__} {child!r:.40}")

    @classmethod
    def parse(cls, text: str) -> Tree:
        """Read "(3 (2 a) (4 gem))". A label touches its bracket, so "( a gem )" has none. Digits make an int."""
        labels: list[Any] = []
        children: list[list[Tree | str]] = [[]]
        for token in _TOKEN.findall(text):
            if token[0] == "(":
                labels.append(int(label) if _INTEGER.fullmatch(label := token[1:]) else label or None)
                children.append([])
            elif token == ")":
                if not labels:
                    raise ValueError(f"a bracket closes that was never opened, in {text!r:.60}")
                inside = children.pop()
                children[-1].append(cls(labels.pop(), inside))
            else:
                children[-1].append(token)
        if labels:
            raise ValueError(f"a bracket is never closed, in {text!r:.60}")
        if len(children[0]) != 1 or isinstance(tree := children[0][0], str):
            raise ValueError(f"expected one tree in brackets, such as '(3 (2 a) (4 gem))', not {text!r:.60}")
        return tree

    def walk(self) -> Iterator[Tree | str]:
        """Every word and subtree from left to right, each tree after its children."""
        return reversed(_parents_first(self))

    def words(self) -> list[str]:
        """The words from left to right."""
        return [item for item in self.walk() if isinstance(item, str)]

    def _flat(self) -> list[Any]:
        return [item if isinstance(item, str) else (item.label, len(item.children)) for item in self.walk()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self._flat() == other._flat()

    def __reduce__(self) -> Any:
        return _from_flat, (self._flat(),)

    def __str__(self) -> str:
        """The bracketed form."""
        parts: list[str] = []
        pending: list[Tree | str | None] = [self]
        while pending:
            item = pending.pop()
            if isinstance(item, Tree):
                parts.append(" (" if item.label is None else f" ({item.label}")
                pending += [None, *reversed(item.children)]
            else:
                parts.append(")" if item is None else f" {item}")
        return "".join(parts)[1:]

    def __repr__(self) -> str:
        return f"<Tree {self}>"


def as_tree(source: Any) -> Tree:
    """A Tree from its bracketed form, from nested tuples or lists of words, or from one of NLTK's trees."""
    if isinstance(source, Tree):
        return source
    if isinstance(source, str):
        return Tree(None, source.split()) if re.fullmatch(r"\s*[^()\s]*\s*", source) else Tree.parse(source)
    if not isinstance(source, tuple | list):
        raise ValueError(f"expected a Tree, a string in brackets or nested tuples of words, not {source!r:.40}")
    flat: list[Any] = []
    for item in reversed(_parents_first(source)):
        if isinstance(item, Tree):
            flat.append((item.label, len(item.children)))
        elif isinstance(item, tuple | list):
            label = getattr(item, "label", None)
            flat.append((label() if callable(label) else None, len(item)))
        elif isinstance(item, str):
            flat.append(item)
        else:
            raise ValueError(f"nested tuples hold words, not {item!r:.40}; give a phrase a label with Tree(label, ...)")
    return _from_flat(flat)


def _parents_first(root: Any) -> list[Any]:
    """Each node before its children, and those from right to left."""
    order, pending = [], [root]
    while pending:
        order.append(item := pending.pop())
        pending += item.children if isinstance(item, Tree) else item if isinstance(item, tuple | list) else ()
    return order


def _from_flat(flat: list[Any]) -> Tree:
    stack: list[Any] = []
    for item in flat:
        if isinstance(item, str):
            stack.append(item)
        else:
            start = len(stack) - item[1]
            stack[start:] = [Tree(item[0], stack[start:])]
    return stack[0]
