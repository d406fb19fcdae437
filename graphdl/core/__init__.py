"""Tensors, the tape, and `apply`. This is the only package that knows a tensor's flag bits.

Read it in this order: context, flags, tape, tensor, lifting, recording, dispatch, variable, trace.
"""

from .assignments import assignments_set_aside, differentiating, note_assignment
from .context import modes, no_grad, using
from .deferred import Deferred, stacked_rows
from .dispatch import Converters, apply, asarray
from .leaves import conform, from_dlpack, get_grad, is_leaf, set_grad, set_grads
from .lifting import placeholders_exist, track_placeholder, value_of
from .numbers import Number, as_number, as_operator, as_unary_operator, is_number, stands_for_a_number, traced_float
from .pieces import Flag, Pieces, Window
from .placement import default_device, device
from .plans import Plan, has_plain_data, planned, shortcut_result
from .recording import (
    Slot,
    beside,
    carries_gradient,
    check_passable,
    fresh_source,
    frozen,
    gradient_slots,
    kind_of,
    program_result,
    record,
    result_of,
    result_slots,
    slot,
)
from .rollback import AllOrNothing, at_once
from .tape import ALIAS, REFUSAL, Record
from .tensor import Operand, Tensor, is_from_variable, is_placed, is_symbolic, placed, symbolic
from .trace import Trace, parameter, rows_to_pass
from .variable import Variable, Write

__all__ = [
    "ALIAS",
    "REFUSAL",
    "AllOrNothing",
    "Converters",
    "Deferred",
    "Flag",
    "Number",
    "Operand",
    "Pieces",
    "Plan",
    "Record",
    "Slot",
    "Tensor",
    "Trace",
    "Variable",
    "Window",
    "Write",
    "apply",
    "as_number",
    "as_operator",
    "as_unary_operator",
    "asarray",
    "assignments_set_aside",
    "at_once",
    "beside",
    "carries_gradient",
    "check_passable",
    "conform",
    "default_device",
    "device",
    "differentiating",
    "fresh_source",
    "from_dlpack",
    "frozen",
    "get_grad",
    "gradient_slots",
    "has_plain_data",
    "is_from_variable",
    "is_leaf",
    "is_number",
    "is_placed",
    "is_symbolic",
    "kind_of",
    "modes",
    "no_grad",
    "note_assignment",
    "parameter",
    "placed",
    "placeholders_exist",
    "planned",
    "program_result",
    "record",
    "result_of",
    "result_slots",
    "rows_to_pass",
    "set_grad",
    "set_grads",
    "shortcut_result",
    "slot",
    "stacked_rows",
    "stands_for_a_number",
    "symbolic",
    "traced_float",
    "track_placeholder",
    "using",
    "value_of",
]
