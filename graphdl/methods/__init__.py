"""Gives `Tensor` its operators, methods and protocols, which need the layers in between. Importing this does it."""

from ..core import Tensor, conversions
from . import array_methods, numpy_protocols, operators, scipy_matmul

for members in (
    conversions.MEMBERS,
    operators.MEMBERS,
    array_methods.MEMBERS,
    numpy_protocols.MEMBERS,
    scipy_matmul.MEMBERS,
):
    for name, member in members.items():
        setattr(Tensor, name, member)
