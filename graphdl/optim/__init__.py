"""Optimisers and schedules, with PyTorch's names and update rules."""

from . import lr_scheduler
from .gradients import clip_grad_norm_, clip_grad_value_
from .lbfgs import LBFGS
from .optimizer import Optimizer, ParamGroup
from .rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, proximal_l1_

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "ParamGroup",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
    "proximal_l1_",
]
