"""What ties a calibration to the model, the equation and the method that it was made with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils.hashes import weights_hash
from picp_fast._utils.inputs import as_tensor
from picp_fast._utils.watch import Watch, reachable
from picp_fast.conformal.calibration import Calibration, outline_of
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.methods import sources_for
from picp_fast.conformal.models import device_of, inference, modules_of, unwrapped
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.probe import Behaviours, Probe
from picp_fast.conformal.storage import describe, holds_code

Parts = Mapping[str, Any]
"""A predictor's "model", "physics", "method", and the other options that a file holds or checks."""


def observer_of(parts: Parts, calibration: Calibration | None = None) -> Observer:
    model, method = unwrapped(parts["model"]), parts["method"]
    sources = sources_for(method, model, parts["physics"], parts["correct"])
    sources = replace(sources, quantity=parts["quantity"], side=parts["side"])
    weight = next(iter(model.parameters()), None) if isinstance(model, nn.Module) else None
    device, dtype = (None, None) if weight is None else (weight.device, weight.real.dtype)
    has_quantiles = (
        getattr(method, "between_quantiles", False) or getattr(model, "quantiles", None) is not None
    )
    observer = Observer(model, modules_of(model), sources, has_quantiles, device, dtype)
    if calibration is not None:
        observer.sources, observer.shape = (
            replace(sources, filter=calibration.filter, beta=calibration.beta),
            calibration.shape,
        )
    return observer


def described(parts: Parts) -> dict[str, Any]:
    return {name: describe(part, {}) for name, part in parts.items() if name != "model"}


@dataclass
class Binding:
    """A calibration, with what its parts were when it was made.

    Comparing them takes a hash of the weights and a run of the probe. A `Watch` spares each call that.
    """

    calibration: Calibration
    descriptions: dict[str, Any]
    probe: Probe | None = None
    _checked: tuple[Watch, Observer] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": None}

    def bind(self, parts: Parts, sample: tuple[Any, Tensor, dict[str, Tensor]] | None) -> None:
        """To the parts as they are now. `sample` is an x, its prediction, and any results known for them."""
        observer = observer_of(parts, self.calibration)
        with inference(observer.model, observer.modules):
            if sample is not None:
                self.probe = Probe.of(*sample[:2], self._behaviours(parts, observer), sample[2])
            self._checked = Watch(*parts.values()), observer

    @contextmanager
    def checked(self, parts: Parts, source: str | None = None) -> Iterator[Observer]:
        """Raises if a part has changed. Inside, the model is in eval mode.

        With a `source`, which names the calibration in an error, all is compared in any case.
        """
        if source is None and self._checked is not None:
            watch, observer = self._checked
            with inference(observer.model, observer.modules):
                if watch.holds(*parts.values()):
                    yield observer
                    watch.after_use()
                    return
        observer = observer_of(parts, self.calibration)
        with inference(observer.model, observer.modules):
            if (difference := self._difference(parts, observer)) is not None:
                raise ValueError(
                    f"{source or 'the predictor'} was calibrated with {difference}, so its guarantee does "
                    "not hold now: use the one that it was calibrated with, or calibrate again"
                )
            self._checked = (watch := Watch(*parts.values())), observer
            yield observer
            watch.after_use()

    def synthetic_probe(self, parts: Parts) -> Probe | None:
        """For a file, once all has been compared."""
        with self.checked(parts, "the predictor") as observer:
            return self.probe and self.probe.synthetic(self._behaviours(parts, observer), _device(observer))

    def _difference(self, parts: Parts, observer: Observer) -> str | None:
        expected, model = self.calibration.weights, parts["model"]
        # `.double()` changes nothing.
        hashes = (weights_hash(model, dtype) for dtype in (None, torch.float32))
        if expected is not None and not any(found in (None, expected) for found in hashes):
            return "other weights"
        now = described(parts)
        name = next((name for name, then in self.descriptions.items() if now[name] != then), None)
        if name is None and self.probe is not None:
            name = self.probe.difference(self._behaviours(parts, observer), _device(observer))
        return name and f"another {name}"

    def _behaviours(self, parts: Parts, observer: Observer) -> Behaviours:
        """Of the parts that are code, or that hold some."""
        calibration, sources = self.calibration, observer.sources

        def physics(x: Tensor, u: Tensor) -> Tensor:
            evidence = Evidence(x, range(1), sources, u)
            has_own_estimate = sources.solve is None and sources.estimates_error
            return torch.cat([evidence.residual, *([evidence.raw_estimate] if has_own_estimate else [])], 1)

        def method(x: Tensor, u: Tensor) -> Tensor:
            outline = outline_of(
                observer.evidence(x, torch.cat([u] * (1 + 2 * observer.has_quantiles), 1)),
                calibration.scale,
                False,
            )
            return torch.cat(
                [outline.scale.expand_as(outline.center), outline.center - outline.prediction], 1
            )

        def quantity(x: Tensor, u: Tensor) -> Tensor:
            return parts["quantity"](x, u).view(1, -1)

        def groups(x: Tensor, u: Tensor) -> Tensor:
            return parts["groups"](x)[:, None]

        def ratio(x: Tensor, u: Tensor) -> Tensor:
            return parts["ratio"](x)[:, None]

        behaviours = {} if (model := observer.model) is None else {"model": lambda x, u: as_tensor(model(x))}
        others = physics, quantity, method, groups, ratio
        return behaviours | {
            run.__name__: run for run in others if holds_code(self.descriptions.get(run.__name__))
        }


def _device(observer: Observer) -> Any:
    """The model's, even if it is a function around a module."""
    return observer.device or next(filter(None, map(device_of, reachable(observer.model))), None)
