"""A graph of element-wise ops as a single kernel, however many outputs it has."""

from graphdl.backend import CONSTANT, Graph, Value

from .expansions import expanded
from .kernel import Access, Instruction, Kernel


def flat_kernel(graph: Graph) -> Kernel:
    """The accesses are the inputs, each 1-d or 0-d, and then the outputs, which are 1-d."""
    graph = expanded(graph)
    accesses = tuple(Access(x.dtype, (1 if x.shape else 0,)) for x in (*graph.inputs, *graph.outputs))
    body = [Instruction("load", x.dtype, (), i) for i, x in enumerate(graph.inputs)]
    positions = {x: i for i, x in enumerate(graph.inputs)}
    for node in graph.nodes:
        value, name = Value(node), node.op.name
        if value in positions:
            continue
        args = tuple(positions[x] for x in node.inputs)
        if node.op is CONSTANT and node.attrs["value"].size == 1:
            body.append(
                Instruction("constant", value.dtype, (), node.attrs["value"].view(f"u{value.dtype.itemsize}").item())
            )
        elif name in ("broadcast_to", "reshape"):
            body.append(Instruction("copy", value.dtype, args))
        elif node.op.signature and not (name == "pow" and value.dtype.kind != "f"):
            body.append(Instruction(name, value.dtype, args))
        else:
            raise ValueError(f"{name} of shape {value.shape} cannot be part of a flat element-wise kernel")
        positions[value] = len(body) - 1
    for access, x in enumerate(graph.outputs, start=len(graph.inputs)):
        body.append(Instruction("store", x.dtype, (positions[x],), (access, False, 0)))
    return Kernel(graph.outputs[0].shape, accesses, tuple(body))
