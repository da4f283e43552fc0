"""What ties a calibration to the model and the options that it was made with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.hashes import weights_hash
from picp_fast._utils.inputs import as_tensor
from picp_fast._utils.watch import Watch, reachable
from picp_fast.conformal.calibration import Calibration, outline_of
from picp_fast.conformal.engine.batch import Inputs
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.models import device_of, inference
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.options import Options
from picp_fast.conformal.probe import Behaviours, Probe
from picp_fast.conformal.shapes import Shapes
from picp_fast.conformal.storage import describe, holds_code


def described(options: Options) -> dict[str, Any]:
    return {name: describe(value, {}) for name, value in options._asdict().items() if name != "model"}


class Binding:
    """A calibration, with the `descriptions` of its options and a probe of their code.

    Comparing those takes a hash of the weights and a run of the model. A `Watch` spares each call that.
    """

    def __init__(self, calibration: Calibration, descriptions: dict[str, Any], probe: Probe | None) -> None:
        self.calibration, self._descriptions, self._probe = calibration, descriptions, probe
        self._watched: tuple[Watch, Observer] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watched": None}

    def bind(self, options: Options) -> None:
        """To the options as they are now, just after the calibration."""
        observer = self._observer(options)
        with inference(observer.model, observer.modules):
            if self._probe is not None:
                self._probe = self._probe.completed(self._behaviours(options, observer))
            self._watched = Watch(*options), observer

    @contextmanager
    def checked(self, options: Options, source: str | None = None) -> Iterator[Observer]:
        """Raises if the model or an option has changed. Inside, the model is in eval mode.

        With a `source`, which names the calibration in an error, all is compared in any case.
        """
        if source is None and self._watched is not None:
            watch, observer = self._watched
            with inference(observer.model, observer.modules):
                if watch.holds(*options):
                    yield observer
                    watch.after_use()
                    return
        observer = self._observer(options)
        with inference(observer.model, observer.modules):
            if (difference := self._difference(options, observer)) is not None:
                raise ValueError(
                    f"{source or 'the predictor'} was calibrated with {difference}, so its guarantee does "
                    "not hold now: use the one that it was calibrated with, or calibrate again"
                )
            self._watched = (watch := Watch(*options)), observer
            yield observer
            watch.after_use()

    def synthetic_probe(self, options: Options) -> Probe | None:
        """For a file, once all has been compared."""
        with self.checked(options, "the predictor") as observer:
            behaviours = self._behaviours(options, observer)
            return self._probe and self._probe.synthetic(behaviours, _device(observer))

    def _observer(self, options: Options) -> Observer:
        observer, calibration = options.observer(), self.calibration
        observer.sources = replace(observer.sources, filter=calibration.filter, beta=calibration.beta)
        observer.shapes, observer.prescribed = Shapes(calibration.shape), calibration.prescribed
        return observer

    def _difference(self, options: Options, observer: Observer) -> str | None:
        expected = self.calibration.weights
        hashes = (weights_hash(options.model, dtype) for dtype in (None, torch.float32))  # for `.double()`
        if expected is not None and not any(found in (None, expected) for found in hashes):
            return "other weights"
        now = described(options)
        name = next((name for name, then in self._descriptions.items() if now[name] != then), None)
        if name is None and self._probe is not None:
            name = self._probe.difference(self._behaviours(options, observer), _device(observer))
        return name and f"another {name}"

    def _behaviours(self, options: Any, observer: Observer) -> Behaviours:
        """Of the model, and of the options that are code or that hold some."""
        sources = observer.sources

        def physics(x: Inputs, u: Tensor) -> Tensor:
            evidence = Evidence(x, range(1), sources, u)
            has_own_estimate = sources.solve is None and sources.estimates_error
            return torch.cat([evidence.residual, *([evidence.raw_estimate] if has_own_estimate else [])], 1)

        def method(x: Inputs, u: Tensor) -> Tensor:
            evidence = observer.evidence(x, torch.cat([u] * 3, 1) if observer.has_quantiles else u)
            scale = outline_of(evidence, self.calibration.scale, False).scale
            return torch.cat([scale.expand_as(evidence.center), evidence.center - evidence.prediction], 1)

        others: Behaviours = {
            "physics": physics,
            "quantity": lambda x, u: as_tensor(options.quantity(x, u)).reshape(1, -1),
            "method": method,
            "groups": lambda x, u: as_tensor(options.groups(x))[:, None],
            "ratio": lambda x, u: as_tensor(options.ratio(x))[:, None],
        }
        own = {} if (model := observer.model) is None else {"model": lambda x, u: as_tensor(model(x))}
        return own | {name: run for name, run in others.items() if holds_code(self._descriptions[name])}


def _device(observer: Observer) -> Any:
    """The model's, even if it is a function around a module."""
    return observer.device or next(filter(None, map(device_of, reachable(observer.model))), None)
