"""What a tensor is, as bits, so that `apply` learns about all its operands with one OR each.

Only this package uses them. The others ask by name, as in `is_symbolic(x)`.
"""

GRAD = 1  # it carries a gradient
STATEFUL = 2  # it was computed from a Variable
SYMBOLIC = 4  # it is a Value of a graph, with no data yet
WEAK = 8  # it stands for a Python number, and so takes on the dtype of the other operand as one does
SPENT = 16  # beside GRAD: all of its gradient would have to pass through a `refusal`
PLACED = 32  # it was put on its device, or computed from one that was, so it does not follow other operands

INHERITED = STATEFUL | SYMBOLIC | PLACED
"""What a result takes over from its operands, gradient or not."""

TRACKED = GRAD | STATEFUL
"""An operand with one of these may need its op to be remembered."""

GRADIENT_STATE = GRAD | SPENT
"""Under this mask, GRAD alone means that a backward pass may still come."""
