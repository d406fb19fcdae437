"""Optimizer and its parameter groups: what all update rules share.

All state hangs in tuples and `Watched` objects, so a compiled call costs the same however many parameters there are.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ..base.errors import located
from ..core import AllOrNothing, Tensor, Variable, Write, asarray, at_once, conform, get_grad, modes, no_grad, set_grad
from ..devices.arrays import moved
from ..devices.discovery import accelerators
from ..nn.module import Parts, as_tuple, is_parameter
from ..ops.checks import check
from ..ops.cotangents import both, is_present
from ..ops.elementwise import where
from ..ops.windows import gather, scatter
from ..state import Watched, namespace_of
from ..turns import EVERYTHING, in_turn
from .gradients import Gradient, pending
from .native import native_rule
from .scalars import Scalar, advance, check_not_negative, number, scalar

schedules: weakref.WeakSet[Any] = weakref.WeakSet()
"""The schedules that keep state for each group. They are listed here so that an optimiser pickles without them."""


class State(Watched):
    """The Variables that an optimiser keeps for one parameter, as attributes."""


class ParamGroup(Watched):
    """Parameters that share a rate and other options, as an optimiser's `param_groups` holds them.

    Read and set the options as items or as attributes: `group["lr"] = 0.01`. An optimiser makes its groups, from
    its class `rule`, the `params`, the rate `lr` and the other `options`.
    """

    params: tuple[Variable, ...]
    state: tuple[State, ...]
    rate: Variable
    _rule: type[Optimizer]
    _names: tuple[str, ...]

    def __init__(self, rule: type[Optimizer], params: tuple[Variable, ...], lr: float, options: dict[str, Any]) -> None:
        rate, state = Variable(number("lr", lr), trainable=False), tuple(State() for _ in params)
        vars(self).update(params=params, state=state, rate=rate, _rule=rule, _names=tuple(options))
        self.update(options)

    @property
    def lr(self) -> Scalar:
        """The learning rate. It is held in a Variable, so setting it compiles nothing again."""
        return scalar(self.rate)

    @property
    def options(self) -> dict[str, Any]:
        """Every option but the rate."""
        return {name: namespace_of(self)[name] for name in self._names}

    def checked(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The options as they would be after `changes`, if these are valid."""
        if unknown := sorted(changes.keys() - set(self._names)):
            known = ["lr", *self._names]
            raise located(ValueError, f"{self._rule.__name__} has no option {unknown[0]!r}; it has {known}")
        return self._rule.check_options({name: changes.get(name, namespace_of(self).get(name)) for name in self._names})

    def update(self, changes: Mapping[str, Any]) -> None:
        """Set several options, all or none. State that they call for, such as a momentum buffer, starts now."""
        options = self.checked({name: value for name, value in changes.items() if name != "lr"})
        if "lr" in changes:
            self.lr = changes["lr"]  # type: ignore[misc]
        for name, value in options.items():
            if name not in namespace_of(self) or namespace_of(self)[name] != value:
                super().__setattr__(name, value)
        for name, start in self._rule.initial_state(self).items():
            for w, state in zip(self.params, self.state):
                if name not in namespace_of(state):
                    value = start if name == "step" else np.broadcast_to(w.dtype.type(start), w.shape)
                    setattr(state, name, Variable(value, trainable=False, device=None if name == "step" else w.device))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr":
            self.update({name: value})
        elif modes.trace and isinstance(value, Tensor):
            check_not_negative("lr", value)
            self.rate.assign(value.detach().reshape(()))
        else:
            self.rate.assign(number("lr", value))

    __setitem__ = __setattr__

    def keys(self) -> tuple[str, ...]:
        """The names of the items: "params", "lr" and the other options."""
        return "params", "lr", *self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> Any:
        if name not in self.keys():
            raise KeyError(name)
        return getattr(self, name)

    def _parts(self) -> Parts:
        return [("lr", self.rate), ("state", [namespace_of(state) for state in self.state])]

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"ParamGroup({len(self.params)} parameters, lr={self.lr!r}{options})"


class Optimizer(Watched):
    """The base of the optimisers, which update Variables from their gradients.

    For a rule of your own, subclass it and define `update`, and if it needs them `initial_state` and `check_options`.

    Parameters
    ----------
    params : iterable of Variable, Module, or list of dict
        What to update. Each dict is a group, with its Variables under "params" and any options that differ for them.
    lr : float
        The learning rate.
    **options
        The rule's other settings, which `update` finds as attributes of its group.

    Attributes
    ----------
    param_groups : tuple of ParamGroup
        The groups, through which options can be changed later.

    Examples
    --------
    >>> class SignDescent(optim.Optimizer):
    ...     def update(self, w, g, state, lr, group):
    ...         return w - lr * gd.sign(g)
    >>> w = gd.Variable([1.0, -1.0])
    >>> opt = SignDescent([w], lr=0.25)
    >>> gd.sum(w * w).backward()
    >>> opt.step()
    >>> w.tolist()
    [0.75, -0.75]
    """

    param_groups: tuple[ParamGroup, ...] = ()

    def __init__(self, params: Any, lr: float, **options: Any) -> None:
        if modes.trace:
            raise located(ValueError, "create the optimiser outside the compiled function, or each call starts anew")
        self._defaults = (("lr", lr), *options.items())
        given = (params,) if isinstance(params, Mapping) else _ordered(params)
        if not given or not all(isinstance(x, Mapping) for x in given):
            given = ({"params": given},)
        for entry in given:
            self.add_param_group(entry)
        if not any(group.params for group in self.param_groups):
            raise located(ValueError, "an optimiser needs at least one parameter, and got none")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Also optimise `param_group["params"]`, with any other entries as its own options."""
        options = dict(self._defaults)
        if "params" not in param_group or param_group.keys() - {"params", *options}:
            raise located(ValueError, f"a group has 'params' and any of {list(options)}, not {list(param_group)}")
        options.update(param_group)
        params = _ordered(options.pop("params"))
        if not all(map(is_parameter, params)):
            raise located(
                TypeError, "an optimiser updates trainable Variables: pass net.parameters() or gd.Variable(x)"
            )
        every = [*params, *(w for group in self.param_groups for w in group.params)]
        if len(set(every)) < len(every):
            raise located(ValueError, "a Variable is listed twice, so it would be updated twice; list each once")
        self.param_groups += (ParamGroup(type(self), params, options.pop("lr"), options),)
        for schedule in list(schedules):
            if vars(schedule).get("optimizer") is self:
                schedule._take_group(self.param_groups[-1])

    @property
    def lr(self) -> Scalar:
        """The rate that all groups share. Setting it sets theirs."""
        first, *others = [group.lr for group in self.param_groups]
        advice = "opt.lr is the rate of all groups, and theirs differ; read opt.param_groups[i]['lr']"
        for rate in others:
            check(rate == first, advice)
        return first

    @lr.setter
    def lr(self, value: Scalar) -> None:
        with AllOrNothing(group.rate for group in self.param_groups):
            for group in self.param_groups:
                group["lr"] = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr":
            object.__setattr__(self, name, value)  # it only assigns Variables, which compiled calls read anyway
        elif name in dict(namespace_of(self).get("_defaults", ())):
            raise located(AttributeError, f"{name} belongs to the groups; set opt.param_groups[i][{name!r}]")
        else:
            super().__setattr__(name, value)

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """A group's options as plain Python values, or an error."""
        return options

    @classmethod
    def initial_state(cls, group: Any) -> dict[str, float]:
        """The first value of each tensor kept for a parameter, in its shape. "step" alone is an integer count."""
        return {}

    def update(self, w: Tensor, g: Tensor, state: Any, lr: Scalar, group: Any) -> Tensor:
        """The new value of `w`, by element-wise arithmetic. Read and replace the attributes of `state`.

        `state.step` already counts this step. For a sparse Variable, all the tensors may be just some of its rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and use the gradients up. `closure` is called first, if given.

        Frozen parameters are passed over. If the step fails or is interrupted, nothing has changed.
        """
        if closure is None:
            self._update_all([])
            return None
        with AllOrNothing(gradients=(w for group in self.param_groups for w in group.params)) as undo:
            loss = closure()
            self._update_all(undo.settling())
        return loss

    def _update_all(self, writes: list[Write]) -> None:
        if modes.trace:
            self._work_out_and_write(writes)
        else:
            in_turn(EVERYTHING, self._work_out_and_write, writes)  # a subclass's rule may use any Variable

    def _work_out_and_write(self, writes: list[Write]) -> None:
        """Work out all that changes, and then change it at once."""
        tracing = modes.trace
        may_be_native = modes.compiles and not tracing and modes.differentiating is None
        for group in self.param_groups:
            native = native_rule(self.update, group) if may_be_native else None
            rate = group.rate.buffer(False) if native else None
            for w, state in zip(group.params, group.state):
                if (get_grad(w) if tracing else w._grad) is None:
                    continue
                kept = namespace_of(state)
                if accelerators:
                    _bring_state_to(w.device, kept)
                if w.frozen:
                    pass
                elif native and (not accelerators or w.device == "cpu") and (not w._sparse or w.ndim):
                    native.step(w, kept, rate, writes)  # type: ignore[arg-type]
                else:
                    writes += self._step_by_ops(w, kept, group)
                writes.append((set_grad, w, None) if tracing else (setattr, w, "_grad", None))
        at_once(writes)

    @no_grad()
    def _step_by_ops(self, w: Variable, kept: dict[str, Variable], group: Any) -> list[Write]:
        g, rows, last_mention = cast(Gradient, pending(w))
        has_gradient = is_present(get_grad(w))  # traced, it may depend on a branch or a length
        slots = {name: x for name, x in kept.items() if name != "step"}
        variables, writes, count = [w, *slots.values()], [], None
        old = [(x if rows is None else gather(x, rows)).detach() for x in variables]
        if last_mention is not None:
            g = gather(g, last_mention)  # every mention of a row then writes the same values
        if "step" in kept and modes.trace:
            count = advance(kept["step"], has_gradient)
        elif "step" in kept:
            writes += kept["step"].assigning(count := kept["step"].item() + 1)
        state = SimpleNamespace(**dict(zip(slots, old[1:])), step=count)
        new = [self.update(old[0], g, state, group.lr, group), *(getattr(state, name) for name in slots)]
        used = (g != 0).any(tuple(range(1, g.ndim)), keepdims=True) if w.sparse else True
        used = both(used, has_gradient)
        for variable, before, after in zip(variables, old, new):
            if used is not True:
                after = asarray(where(used, after, before), w.dtype)
            writes += variable.assigning(after) if rows is None else _assigning_rows(variable, rows, after, before)
        return writes

    def zero_grad(self) -> None:
        """Drop the gradients without using them. After `step` there are none to drop."""
        for group in self.param_groups:
            for w in group.params:
                set_grad(w, None)

    def _parts(self) -> Parts:
        return [("param_groups", self.param_groups)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"


def _bring_state_to(device: str, kept: dict[str, Variable]) -> None:
    for name, x in kept.items():
        if name != "step":
            x.move_to(device)


def _assigning_rows(table: Variable, rows: Tensor, values: Tensor, like: Tensor) -> list[Write]:
    if modes.trace:
        return table.assigning(scatter(table.detach(), rows, values, add=False))
    values = conform(values, like, "assign")
    return [(operator.setitem, table.own_buffer(), *(moved(x._value, table.device) for x in (rows, values)))]


def _ordered(params: Any) -> tuple[Any, ...]:
    if isinstance(params, set | frozenset):
        raise located(TypeError, "a set has no fixed order, which saved state relies on; pass a list of parameters")
    return as_tuple(params)
