"""What a family of estimators needs to be tested, in tables by class name. Each family has a module here."""

from support.settings import boltzmann, feedforward, hedge, sequences, stacking, topics

ARGUMENTS = boltzmann.ARGUMENTS | hedge.ARGUMENTS | sequences.ARGUMENTS | stacking.ARGUMENTS | topics.ARGUMENTS
"""Further arguments for a small model."""

CHECK_ARGUMENTS = (
    boltzmann.CHECK_ARGUMENTS
    | feedforward.CHECK_ARGUMENTS
    | hedge.CHECK_ARGUMENTS
    | stacking.CHECK_ARGUMENTS
    | topics.CHECK_ARGUMENTS
)
"""Arguments for scikit-learn's checks, where they would take too long at the defaults."""

SAMPLES = sequences.SAMPLES
"""A function that gives `X, y` and a dict of further arguments of `fit`, where a table will not do."""
