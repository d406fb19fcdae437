"""From Python to programs: `gd.compile`, which traces a function, and `gd.Graph`, which is built by hand."""
