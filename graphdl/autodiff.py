"""Reverse-mode gradients: one walk back along the tape, and the functions built on it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import tree
from .errors import GradientError, located
from .node import Op, Value, serials
from .operators import FUNCTIONS
from .ops.creation import ones_like, zeros_like
from .ops.reductions import sum_to_shape
from .ops.windows import Pieces, add_cotangents, dense
from .state import modes, using
from .tape import ALIAS, GRAD, PLACED, REFUSAL, SPENT, STATEFUL, SYMBOLIC, Record
from .tensor import Operand, Tensor, asarray, get_grad, record, set_grad

_IDENTITY = Op(ALIAS, rules=[lambda g, out, x: g])


def slot(x: Tensor) -> Any:
    """The key under which the cotangent of `x` is summed: its place on the tape, its Variable, or itself."""
    origin = x._origin
    if origin is None:
        return x
    return (origin, x._position) if x._position else origin


def collect(outputs: Iterable[Tensor], floor: int) -> tuple[list[Record], dict[Any, Tensor]]:
    """The records made after serial `floor` that `outputs` depend on, in order, and the tensors where they begin."""
    records: set[Record] = set()
    boundary: dict[Any, Tensor] = {}
    stack: list[Any] = list(outputs)
    while stack:
        x = stack.pop()
        if type(x) is not Tensor or not x._flags & GRAD:
            continue
        origin = x._origin
        if type(origin) is not Record or origin.serial < floor:
            boundary[slot(x)] = x
        elif origin not in records:
            records.add(origin)
            stack.extend(origin.inputs)
    return sorted(records, key=operator.attrgetter("serial")), boundary


@using(walking_back=True)
def backpropagate(
    records: list[Record], seeds: Iterable[tuple[Tensor, Tensor]], targets: set[Any] | None = None
) -> dict[Any, Any]:
    """Carry the cotangents in `seeds` back through `records`. With `targets`, only as far as those slots need."""
    if reasons := [entry.attrs["reason"] for entry in records if entry.op is REFUSAL]:
        raise located(GradientError, reasons[0])
    needed = None if targets is None else _downstream(records, targets)
    cotangents: dict[Any, Any] = {}
    watcher, entry = modes.watcher, None

    def send(x: Tensor, g: Any) -> None:
        if watcher and entry:
            watcher.check_cotangent(entry, g)
        if type(g) is Tensor:
            # Rules leave it to the walk to undo NumPy's broadcasting and promotion.
            if g._value.shape != x._value.shape:
                g = sum_to_shape(g, x.shape)
            if g._value.dtype != x._value.dtype:
                g = asarray(g, x.dtype)
        key = slot(x)
        cotangents[key] = add_cotangents(cotangents[key], g) if key in cotangents else g

    def take(key: Any) -> Any:
        return dense(cotangents.get(key) if targets and key in targets else cotangents.pop(key, None))

    for output, seed in seeds:
        if output._flags & GRAD:
            send(output, seed)
    for entry in reversed(records):
        op, inputs, attrs = entry.op, entry.inputs, entry.attrs
        flags, wanted = GRAD, []
        for x in inputs:
            own = x._flags if type(x) is Tensor else 0
            flags |= own
            wanted.append(own & GRAD and (needed is None or slot(x) in needed))
        if not any(wanted):
            continue
        flags &= GRAD | STATEFUL | SYMBOLIC | PLACED
        if op.joint_rule:
            gs = [take((entry, i) if i else entry) for i in range(len(entry.results))]
            if any(g is not None for g in gs):
                outs = [_result(entry, i, flags) for i in range(len(gs))]
                for x, want, g in zip(inputs, wanted, op.joint_rule(gs, outs, inputs, wanted, **attrs)):
                    if want and g is not None:
                        send(x, g)
        elif (g := take(entry)) is not None:
            arguments = g, Tensor(entry.results[0], flags, entry), *inputs
            for x, want, rule in zip(inputs, wanted, op.rules):
                if want and rule:
                    send(x, rule(*arguments, **attrs) if attrs else rule(*arguments))
    return cotangents


def _result(entry: Record, position: int, flags: int) -> Tensor:
    value = entry.results[position]
    flags &= STATEFUL | PLACED | GRAD * (value.dtype.kind == "f")
    return Tensor(value, flags | SYMBOLIC * (type(value) is Value), entry, position)


def _downstream(records: list[Record], targets: set[Any]) -> set[Any]:
    reached = set(targets)
    for entry in records:
        if any(type(x) is Tensor and slot(x) in reached for x in entry.inputs):
            reached.update((entry, i) if i else entry for i in range(len(entry.results)))
    return reached


def _seed(output: Tensor, gradient: Operand | None, caller: str) -> Tensor:
    if output.dtype.kind != "f":
        raise located(TypeError, f"{caller}: only floats have a gradient, and the result is {output.dtype}")
    if gradient is None:
        if output.size != 1:
            raise located(ValueError, f"{caller}: the result must be a scalar, not of shape {output.shape}; sum it")
        return ones_like(output)
    seed = asarray(gradient, output.dtype)
    if seed.shape != output.shape:
        raise located(ValueError, f"{caller}: the gradient has shape {seed.shape} but the result {output.shape}")
    return seed.to(output.device)


def backward(output: Tensor, gradient: Operand | None, inputs: Iterable[Tensor] | None) -> None:
    if not output._flags & GRAD:
        raise located(
            GradientError,
            "backward: this tensor has no gradient; it must be computed, outside gd.no_grad(), "
            "from a Variable or a tensor made with requires_grad=True",
        )
    if output._flags & SYMBOLIC and not modes.trace:
        raise located(GradientError, "backward needs data; on placeholders use gd.gradients(cost, variables)")
    with using(recording=True):
        output = asarray(output)
    records, leaves = collect([output], modes.trace.floor if modes.trace else 0)
    if any(not isinstance(key, Tensor) for key in leaves):
        raise outside_gradient()
    targets = None
    if inputs is not None:
        targets = {inputs} if isinstance(inputs, Tensor) else set(inputs)
        if not all(isinstance(x, Tensor) and x._origin is None and x._flags & GRAD for x in targets):
            raise located(GradientError, "backward: inputs must be trainable Variables, or leaves with requires_grad")
        leaves = {x: read for x, read in leaves.items() if x in targets}
    with using(recording=False):
        found = backpropagate(records, [(output, _seed(output, gradient, "backward"))], targets)
        totals = [(x, add_cotangents(get_grad(x), found[x].detach())) for x in leaves if x in found]
    for x, total in totals:
        set_grad(x, total if x._flags & STATEFUL or not isinstance(total, Pieces) else total.dense())


FUNCTIONS["backward"] = backward


def outside_gradient() -> GradientError:
    return located(
        GradientError,
        "backward() in traced code reaches a tensor that was computed outside it from something trainable; "
        "pass x.detach(), or move that computation inside",
    )


def gradients(cost: Tensor, sources: Sequence[Tensor], gradient: Operand | None = None) -> list[Tensor]:
    """The gradient of the scalar `cost` for each of `sources`, eager or symbolic. `.grad` is left alone."""
    if isinstance(sources, Tensor):
        raise located(TypeError, "gradients: pass a list of tensors, as in gd.gradients(cost, [w])")
    sources = list(sources)
    for x in [cost, *sources]:
        if not (isinstance(x, Tensor) and x._flags & GRAD):
            raise located(
                GradientError,
                "gradients: the cost and every source must carry a gradient, that is, come from a trainable Variable, "
                "a float placeholder or requires_grad=True, outside gd.no_grad()",
            )
    with using(recording=True):
        cost = asarray(cost)
    records, _ = collect([cost], 0)
    return _gradients_of(records, cost, _seed(cost, gradient, "gradients"), sources)


def _gradients_of(records: list[Record], cost: Tensor, seed: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    found = backpropagate(records, [(cost, seed)], {slot(x) for x in sources})
    return [asarray(dense(found[slot(x)])) if slot(x) in found else zeros_like(x) for x in sources]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns the scalar result of `function` and its gradient for the arguments `argnums`.

    Those may be arrays or tuples, lists and dicts of them. With `has_aux`, `function` returns (scalar, anything).
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if any(not -len(args) <= i < len(args) for i in positions):
            raise located(TypeError, f"grad: argnums={argnums}, but {len(args)} positional arguments were passed")
        floor = next(serials)
        watched = list(args)
        for i in positions:
            watched[i] = tree.map_leaves(_fresh_source, args[i])
        sources, structure = tree.flatten(tuple(watched[i] for i in positions))
        with using(recording=True, differentiating=True):
            result = function(*watched, **kwargs)
            if isinstance(result, tuple | list | dict) != has_aux or (has_aux and len(result) != 2):
                raise located(TypeError, "grad: the function must return a scalar, or with has_aux=True (scalar, aux)")
            cost = asarray(result[0] if has_aux else result)
        records, boundary = collect([cost], floor)
        # The results stay on the tape only if something outside could ask for their gradient.
        nested = modes.recording and not boundary.keys() <= set(map(slot, sources))
        symbolic = bool(cost._flags & SYMBOLIC)
        with using(recording=nested):
            grads = tree.unflatten(structure, _gradients_of(records, cost, _seed(cost, None, "grad"), sources))
            value: Any = cost if nested or (symbolic and not modes.trace) else asarray(cost)
        if has_aux:
            value = value, tree.map_leaves(lambda x: _released(x, sources, floor), result[1])
        return value, grads[0] if isinstance(argnums, int) else grads

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, but the new function returns the gradient alone, or (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def _fresh_source(x: Operand) -> Tensor:
    """A tensor with a slot of its own, so that nested calls of `grad` cannot confuse their variables."""
    x = asarray(x)
    if x.dtype.kind != "f":
        raise located(TypeError, f"grad: cannot differentiate for an argument of dtype {x.dtype}; pass floats")
    flags = x._flags & (SYMBOLIC | STATEFUL | PLACED) | GRAD
    if x._flags & (GRAD | STATEFUL):
        return Tensor(x._value, flags, Record(_IDENTITY, [x], {}, [x._value]))
    return Tensor(x._value, flags)


def _released(x: Any, sources: list[Tensor], floor: int) -> Any:
    """`x` without a gradient that only the finished call of `grad` gave it."""
    if type(x) is Tensor and (not modes.recording or collect([x], floor)[1].keys() <= set(sources)):
        return x.detach()
    return x


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Decorate a function of tensors so that `rule(g, out, *inputs)` gives its gradient.

    The rule returns one cotangent an input (None for none). Keyword arguments go to both as they are.
    """

    def joint_rule(gs: list[Tensor], outs: list[Tensor], operands: list[Tensor], wanted: Any, keywords: dict) -> list:
        *inputs, _ = operands
        found = rule(gs[0], outs[0], *inputs, **keywords)
        found = [g if g is None else asarray(g) for g in (found if isinstance(found, tuple | list) else [found])]
        if len(found) != len(inputs):
            raise located(GradientError, f"a custom gradient gave {len(found)} cotangents for {len(inputs)} inputs")
        for g, x in zip(found, inputs):
            if g is not None and (
                g.ndim < x.ndim or any(n not in (1, m) for n, m in zip(x.shape[::-1], g.shape[::-1]))
            ):
                raise located(GradientError, f"a custom gradient has shape {g.shape} for an input of shape {x.shape}")
        return found

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(function)
        def customised(*args: Operand, **kwargs: Any) -> Tensor:
            inputs = [asarray(x) for x in args]
            frozen = [Tensor(x._value, x._flags & ~(GRAD | SPENT), x._origin, x._position) for x in inputs]
            out = asarray(function(*frozen, **kwargs))
            if out._flags & GRAD:
                raise located(
                    GradientError,
                    "a function with a custom gradient uses a trainable tensor that is not a positional argument, "
                    "whose gradient would be lost; pass it as one",
                )
            if not any(x.requires_grad for x in inputs):
                return out
            return record(Op(ALIAS, joint_rule=joint_rule), [*inputs, out], {"keywords": kwargs}, [out._value])[0]

        return customised

    return decorate
