"""Topic models of word counts. See docs/models/topics.md."""

from .replicated import OverReplicatedSoftmax, ReplicatedSoftmax
from .retrieval import RetrievalCurves, nearest_documents, retrieval_curves

__all__ = ["OverReplicatedSoftmax", "ReplicatedSoftmax", "RetrievalCurves", "nearest_documents", "retrieval_curves"]
