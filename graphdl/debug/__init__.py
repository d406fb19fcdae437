"""Tools for finding faults: pictures, and modes that stop early."""
