"""The losses of a training run, and which of its epochs was best."""

from dataclasses import dataclass, field


@dataclass
class History:
    """What `pf.train` measured in each epoch, those before a resumption included: `surrogate.history`.

    Attributes:
        losses: the mean loss of the training samples. The residual is no part of it.
        validation_losses: the same for the validation samples. Empty if there are none.
    """

    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)

    @property
    def epochs(self) -> int:
        """How many epochs were finished."""
        return len(self.losses)

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights are kept, counted from 1. Without validation it is the last."""
        losses = self.validation_losses
        return losses.index(min(losses)) + 1 if losses else self.epochs
