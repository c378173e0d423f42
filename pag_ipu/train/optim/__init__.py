"""Optimisers with PyTorch's names, arguments and defaults, and schedules for their learning rate."""

from pag_ipu.train.optim.elementwise import LAMB, SGD, Adagrad, Adam, AdamW, Lion, RMSprop
from pag_ipu.train.optim.matrix import Adafactor, Muon
from pag_ipu.train.optim.optimizer import Optimizer
from pag_ipu.train.optim.schedules import cosine_schedule, linear_schedule
from pag_ipu.train.optim.user_rules import from_rule
from pag_ipu.train.scaling import LossScale

__all__ = [
    "LAMB",
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "LossScale",
    "Muon",
    "Optimizer",
    "RMSprop",
    "cosine_schedule",
    "from_rule",
    "linear_schedule",
]
