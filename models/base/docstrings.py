"""Complete numpydoc docstrings for estimators, from descriptions that each stand once."""

from __future__ import annotations

import inspect
import re

SHARED = """
class_weight : dict or "balanced"
    A weight for each label, which multiplies `sample_weight`. "balanced" gives every class the same total.
scale : bool
    Whether to standardise the columns, so that they may be in any units.
shuffle : bool
    Whether each epoch takes the rows in a new random order.
batch_size : int
    The number of rows in one step.
random_state : int or NumPy generator
    The seed. One seed gives one model on a given CPU. None takes a seed from NumPy's global generator.
device : str
    Where to compute, such as "cpu" or "cuda". None is the default device at the time of the fit.
verbose : bool
    Whether to show a progress bar.
classes_ : ndarray of shape (n_classes,)
    The labels, in sorted order.
n_outputs_ : int
    The number of targets.
n_features_in_ : int
    The number of columns in training.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The names of the columns, if the training data had any.
target_names_in_ : list of str
    The names of the columns of `y`, if that was a frame with several.
history_ : list of dict
    One record an epoch, with its number `epoch`, the mean training `loss` and any `validation_loss`.
"""

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)(?: : (.*))?((?:\n+ +.*)*)", re.MULTILINE)


def sections(docstring: str | None) -> dict[str, str]:
    """The text under each heading. The summary is under the empty one."""
    summary, *rest = _HEADING.split(inspect.cleandoc(docstring or ""))
    return {heading: text.strip() for heading, text in zip(["", *rest[::2]], [summary, *rest[1::2]])}


def entries(section: str) -> dict[str, tuple[str, str]]:
    """The type and the indented description of each name."""
    return {name: (kind, description) for name, kind, description in _ENTRY.findall(section)}


def complete(estimator: type) -> str:
    """The class's docstring with all its arguments, their defaults, and the attributes that it or a base lists.

    A name that the class does not describe takes the description of its nearest base that does, or that in `SHARED`.
    """
    family = [sections(base.__doc__) for base in estimator.__mro__]
    known: dict[str, tuple[str, str]] = {}
    for text in [*(parts.get(heading, "") for parts in family for heading in ("Parameters", "Attributes")), SHARED]:
        known |= {name: x for name, x in entries(text).items() if x[1] and name not in known}
    attributes = [name for parts in family for name in entries(parts.get("Attributes", ""))]

    def entry(name: str, default: str = "") -> str:
        kind, description = known.get(name, ("", ""))
        return f"{name} : {kind}{default}{description}"

    # Positional arguments keep their order. The others follow, from the most particular to the most widely shared.
    places, arguments = {name: i for i, name in enumerate(known)}, inspect.signature(estimator).parameters
    ordered = sorted(arguments.values(), key=lambda x: places.get(x.name, 0) if x.kind is x.KEYWORD_ONLY else -1)
    generated = {
        "Parameters": "\n".join(entry(x.name, f", default={x.default!r}".replace("'", '"')) for x in ordered),
        "Attributes": "\n".join(map(entry, dict.fromkeys(attributes))),
    }
    own = sections(estimator.__doc__)
    summary, parts = own.pop(""), generated | own | generated
    return "\n\n".join([summary, *(f"{name}\n{'-' * len(name)}\n{text}" for name, text in parts.items())]) + "\n"
