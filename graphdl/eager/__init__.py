"""What makes define-by-run fast: a function of several ops runs as one step, and is one entry of the tape.

The Python of the user's program still runs at every step, and every result is there at once. Which code computes a
value depends on shapes and dtypes alone. Under `gd.no_compile()` none of this is used.
"""
