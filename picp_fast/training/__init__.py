"""Training, and the transforms that let a model map physical units to physical units."""

from picp_fast.training.history import History
from picp_fast.training.loop import train
from picp_fast.training.losses import pinball, relative_l2
from picp_fast.training.surrogate import Surrogate
from picp_fast.training.transforms import ChannelsLast, FillMissing, Log, Normalize, Resample, Transform

__all__ = [
    "ChannelsLast",
    "FillMissing",
    "History",
    "Log",
    "Normalize",
    "Resample",
    "Surrogate",
    "Transform",
    "pinball",
    "relative_l2",
    "train",
]
