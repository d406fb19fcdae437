"""What traced Python depends on, so that a program is never used after that has changed.

`watch.py` follows the code that runs during a trace, and `reach.py` guards all that this code can read. What they
cannot vouch for is reported, never ignored. `trust.py` lists the little that is taken on trust.
"""
