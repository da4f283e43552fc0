"""The experiments of the PI-CP paper: `python -m bench.paper`."""

from bench.paper.architectures import ARCHITECTURES
from bench.paper.methods import METHODS, Method
from bench.paper.presets import PRESETS, Preset
from bench.paper.report import write_report
from bench.paper.results import Results
from bench.paper.runner import run

__all__ = ["ARCHITECTURES", "METHODS", "PRESETS", "Method", "Preset", "Results", "run", "write_report"]
