"""The static graph and its rewrites. They know values and nodes, and no Tensor."""
