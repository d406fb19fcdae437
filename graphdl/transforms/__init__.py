"""Functions of functions that become one node of a graph, and can still be differentiated."""
