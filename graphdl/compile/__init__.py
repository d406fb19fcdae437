"""From a Python function to an optimised graph: tracing, guards, the cache and the rewrites."""
