"""What traced Python depends on, so that a program is never used after that has changed.

`watch.py` follows the code that runs during a trace, `usage.py` collects the names that it uses, and `reach.py` guards
all that it can read by them. What they cannot vouch for is reported, never ignored. `trust.py` lists the little that is
taken on trust.
"""
