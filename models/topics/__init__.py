"""Topic models of word counts. See docs/topics.md."""

from .estimators import OverReplicatedSoftmax, ReplicatedSoftmax
from .retrieval import RetrievalCurves as RetrievalCurves
from .retrieval import nearest_documents as nearest_documents
from .retrieval import retrieval_curves as retrieval_curves

__all__ = ["OverReplicatedSoftmax", "ReplicatedSoftmax"]
