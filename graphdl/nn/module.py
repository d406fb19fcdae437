"""Module: the base of layers and models, and the modules that only hold others."""

from __future__ import annotations

import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..base.errors import located
from ..base.wrapper import Wrapper
from ..core import AllOrNothing, Operand, Tensor, Variable, conform
from ..devices.discovery import check_device
from ..jit.function import BoundCompiled
from ..state import Watched, namespace_of
from .torch_layout import converted, flattenings

Parts = Iterable[tuple[Any, Any]]
"""What an object holds, as (name, part) pairs."""


def parts_of(x: Any) -> Parts:
    """What a module or a container holds. Nothing for any other object."""
    if isinstance(x, Module):
        return x._parts()
    return x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list | tuple) else ()


def _module_behind(x: Any) -> Any:
    """A transformed module, or a module's method, counts as that module: its weights must be trained and saved."""
    inner = x
    while isinstance(inner, Wrapper):
        inner = inner.function
    owner = inner.__self__ if isinstance(inner, types.MethodType | BoundCompiled) else inner
    return owner if isinstance(owner, Module) else x


def walk(root: Any, parts: Callable[[Any], Parts] = parts_of, path: str = "") -> Iterator[tuple[str, Any]]:
    """`root` and every object inside it, each once, with its dotted path."""
    seen: dict[int, Any] = {}
    stack = [(path, root)]
    while stack:
        path, item = stack.pop()
        item = _module_behind(item)
        if id(item) not in seen:
            seen[id(item)] = item  # kept alive, so that no other object gets its id
            yield path, item
            stack += reversed([(f"{path}.{name}" if path else str(name), part) for name, part in parts(item)])


def variables_of(module: Module) -> dict[str, Variable]:
    """Every Variable inside, trainable or not, by its dotted name."""
    return {path: x for path, x in walk(module) if isinstance(x, Variable)}


def _places(item: Any, path: str, owner: Module, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any, Module]]:
    """Like `walk`, but with every name of what is shared, and with the module that holds each object."""
    item = _module_behind(item)
    if id(item) not in above:
        yield path, item, owner
        for name, part in parts_of(item):
            holder = item if isinstance(item, Module) else owner
            yield from _places(part, f"{path}.{name}" if path else str(name), holder, (*above, id(item)))


def as_tuple(tensors: Any) -> tuple[Any, ...]:
    """One tensor, an iterable of them or a module's parameters, as a tuple."""
    if isinstance(tensors, Module):
        return tuple(tensors.parameters())
    return (tensors,) if isinstance(tensors, Tensor | np.ndarray) else tuple(tensors)


def is_parameter(x: Any) -> bool:
    """Whether `x` is a weight, frozen or not, as against plain state."""
    return isinstance(x, Variable) and (x.trainable or x.frozen)


def _is_setting(x: Any) -> bool:
    return isinstance(x, int | float | str) or (type(x) is tuple and set(map(type, x)) == {int})


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` found on one side only."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Watched):
    """The base of layers and models. Subclass it, and define `forward`.

    A module owns the Variables and modules among its attributes, also inside lists, tuples and dicts. A subclass need
    not call `super().__init__()`. Modules can be pickled and deep-copied.

    Attributes
    ----------
    training : bool
        Whether layers such as dropout act as in training. `train` and `eval` set it.

    Examples
    --------
    >>> class Residual(nn.Module):
    ...     def __init__(self, size):
    ...         self.inner = nn.Linear(size, size)
    ...     def forward(self, x):
    ...         return x + nn.relu(self.inner(x))
    >>> [name for name, _ in Residual(4).named_parameters()]
    ['inner.weight', 'inner.bias']
    """

    training: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set here, so that a subclass need not call super().__init__().
        module = super().__new__(cls)
        vars(module)["training"] = True
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result of a call. Each kind of module defines this; call the module itself to run it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = namespace_of(self).get(name)
        if isinstance(old, Variable) and isinstance(value, Tensor | np.ndarray) and not isinstance(value, Variable):
            raise located(TypeError, f"{name} is a Variable, and would stop being one; write {name}.assign(value)")
        # `self.count += 1` and a repeated `train()` change nothing that compiled functions need to look at.
        if old is not value or old is None:
            super().__setattr__(name, value)

    def _parts(self) -> Parts:
        return namespace_of(self).items()

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """`parameters()`, with their dotted names."""
        return [(path, x) for path, x in walk(self) if is_parameter(x)]

    def parameters(self) -> list[Variable]:
        """The weights, each once. Frozen ones are included, and `trainable` tells them apart."""
        return [x for _, x in self.named_parameters()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module and all inside it, with their dotted names."""
        return [(path, x) for path, x in walk(self) if isinstance(x, Module)]

    def modules(self) -> list[Module]:
        """This module and all those inside it."""
        return [x for _, x in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly inside this one, with their names."""
        inside = walk(self, lambda x: () if isinstance(x, Module) and x is not self else parts_of(x))
        return [(path, x) for path, x in inside if isinstance(x, Module) and x is not self]

    def children(self) -> list[Module]:
        """The modules directly inside this one."""
        return [x for _, x in self.named_children()]

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module inside, and last on this one."""
        for module in self.modules()[1:] + [self]:
            fn(module)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The value of every Variable, trainable or not, by name. Later updates leave these values alone."""
        return {path: x.detach() for path, x in variables_of(self).items()}

    def load_state_dict(self, state_dict: Mapping[str, Operand], strict: bool = True) -> IncompatibleKeys:
        """Assign all of these values, or raise and assign none.

        If `strict` is false, names on one side only are passed over. The result lists them as `missing_keys` and
        `unexpected_keys`.
        """
        variables = variables_of(self)
        missing = [name for name in variables if name not in state_dict]
        extra = [name for name in state_dict if name not in variables]
        if strict and (missing or extra):
            raise located(ValueError, f"load_state_dict: missing names {missing}, unexpected names {extra}")
        values = {x: conform(state_dict[name], x, name) for name, x in variables.items() if name in state_dict}
        with AllOrNothing(values):
            for variable, value in values.items():
                variable.assign(value)
        return IncompatibleKeys(missing, extra)

    def load_torch_state_dict(self, state_dict: Mapping[str, Operand]) -> Self:
        """Assign a dict of arrays with PyTorch's names and layouts, all or none, and return the module.

        Each layer converts its own arrays. PyTorch flattens an image with its channels first, so a `Linear` after a
        convolution and a `Flatten` also has its rows reordered.
        """
        places = list(_places(self, "", self))
        flattened = flattenings(places)
        values = converted(places, state_dict, flattened)
        self.load_state_dict(
            {name: values[x] for name, x, _ in places if isinstance(x, Variable) and x in values}, False
        )
        for flatten, channels, _ in flattened:
            flatten._loaded_channels |= {channels}
        return self

    def _from_torch(self, name: str, value: Tensor) -> Tensor:
        """One of this module's own arrays, from PyTorch's layout to ours."""
        return value

    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode`, here and in every module inside. A compiled function compiles once for each."""
        for module in self.modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, in which dropout is off and batch norms use their running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter inside if `requires_grad` is false, or else thaw them.

        Frozen weights get no gradient, and optimisers pass over them. They can be thawed after the optimiser was made.
        """
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self) -> None:
        """Drop the pending gradient of every parameter."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move every Variable inside, in place. Optimisers' state and compiled functions follow at their next step."""
        check_device(device)
        for _, x in walk(self):
            if isinstance(x, Variable):
                x.move_to(device)
            elif isinstance(x, Module):
                for name, constant in list(namespace_of(x).items()):
                    if type(constant) is Tensor and not constant.requires_grad:
                        setattr(x, name, constant.to(device))
        return self

    def __repr__(self) -> str:
        plain = [(name, x) for name, x in namespace_of(self).items() if _is_setting(x) and name[0] != "_"]
        settings = ", ".join(f"{name}={x!r}" for name, x in plain if name != "training")
        children = "".join(f"({name}): {child!r}\n" for name, child in self.named_children())
        return f"{type(self).__name__}({settings}" + ("\n" + textwrap.indent(children, "  ") if children else "") + ")"


class ModuleList(Module):
    """A list of `modules`, which a model indexes or loops over. Unlike a list, it adds no time to a compiled call."""

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        self.layers: tuple[Any, ...] = ()
        self.extend(modules)

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add these modules at the end."""
        added = tuple(modules)
        for layer in added:
            if not callable(layer) or isinstance(layer, type):
                raise located(TypeError, f"{type(self).__name__} holds layers such as nn.ReLU(), not {layer!r}")
        self.layers += added
        return self

    def append(self, module: Any) -> Self:
        """Add one module at the end."""
        return self.extend([module])

    def _parts(self) -> Parts:
        return [*enumerate(self.layers), *(part for part in namespace_of(self).items() if part[0] != "layers")]

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


class Sequential(ModuleList):
    """Applies `layers`, which are modules or plain functions, one after another.

    Examples
    --------
    >>> net = nn.Sequential(nn.Linear(4, 8), gd.tanh, nn.Linear(8, 2))
    >>> net(np.ones(4)).shape, net[:2](np.ones(4)).shape
    ((2,), (8,))
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]
