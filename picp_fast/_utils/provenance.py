"""What a module was trained on. The record stays on the module, so that every wrapper and copy has it."""

from collections.abc import Iterable
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

ChannelNames = tuple[tuple[str, ...], tuple[str, ...]]  # of the inputs, and of the outputs

_ATTRIBUTE = "_picp_training"


class Record(TypedDict):
    """A plain dict, so that a pickled module does not come to need this library."""

    hashes: Tensor  # of each y
    channels: list[int]  # the numbers of channels that those had
    channel_names: ChannelNames | None
    starts: dict[str, str | None]  # for each checkpoint that it has written, the weights that it started from


def empty() -> Record:
    return Record(hashes=torch.empty(0, dtype=torch.int64), channels=[], channel_names=None, starts={})


def record(module: nn.Module) -> Record:
    """The module's record. Asking for one marks the module as trained."""
    return vars(module).setdefault(_ATTRIBUTE, empty())


def records(objects: Iterable[object]) -> list[Record]:
    """Of those among them that are modules and have one."""
    return [
        vars(item)[_ATTRIBUTE] for item in objects if isinstance(item, nn.Module) and _ATTRIBUTE in vars(item)
    ]


def source_of(data: Any) -> Any:
    """The data set behind any loaders and subsets."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    return data


def checked_channel_names(data: Any, known: Iterable[ChannelNames | None]) -> ChannelNames | None:
    """The data's names, or else the first that is known. Data that have names check them against those."""
    source, known = source_of(data), [*filter(None, known)]
    for names in known if hasattr(source, "check_channel_names") else ():
        source.check_channel_names(names)
    return getattr(source, "channel_names", None) or next(iter(known), None)
