import re
from dataclasses import replace

import pytest
from PIL import Image

from bench.paper import PRESETS, Results
from bench.paper.claims import claims
from bench.paper.publish import PAGE, PUBLISHED, completed, filled
from bench.paper.runner import titled_rows
from bench.paper.tables import markdown, timings

TEXT, RESULTS = PAGE.read_text(encoding="utf-8"), Results.load(PUBLISHED)


def with_error(error):
    rows = [row | {"error": error} for row in RESULTS.rows("errors")]
    return replace(RESULTS, experiments=RESULTS.experiments | {"errors": rows})


def test_no_row_is_missing():
    assert sum(map(len, RESULTS.experiments.values())) == len(titled_rows(PRESETS[RESULTS.preset]))


def test_the_page_s_tables_are_those_of_the_results():
    assert filled(TEXT, RESULTS) == TEXT
    assert filled(TEXT, with_error(0.5)) != TEXT


def test_the_page_s_figures_are_those_of_the_results():
    paths = re.findall(r"!\[.*?\]\((.*?)\)", TEXT)
    assert paths
    for path in paths:
        with Image.open(PAGE.parent / path) as image:
            assert image.text["Source"] == RESULTS.digest


@pytest.mark.parametrize(("error", "verdict"), [(0.003, "yes"), (0.009, "in part"), (0.0101, "no")])
def test_a_verdict_follows_the_figures(error, verdict):
    assert next(line[2] for line in claims(with_error(error)) if line[0].startswith("Darcy: 1.0%")) == verdict


@pytest.mark.parametrize(("solver_error", "samples"), [(0.005, "never"), (0.02, "55,000")])
def test_a_surrogate_must_beat_a_solver_only_if_that_is_as_accurate(solver_error, samples):
    model = {"cpu_seconds": 104, "training_fields": 2000, "hardware": {"threads": 1}}
    seconds = {"surrogate_seconds": 1e-3, "solver_seconds": 5e-4, "generator_seconds": 3e-3}
    row = {"scenario": "mine", "models": ["it"], "error": 0.01, "solver_error": solver_error} | seconds
    _, line = timings(Results("mine", {"timings": [row]}, {"it": model}))
    assert line[-1] == samples


def test_an_unfinished_run_replaces_only_its_own_rows():
    row = RESULTS.row("errors", scenario="darcy, padded")
    new = row | {"error": 0.5, "models": ["new"]}
    run = Results(RESULTS.preset, {"errors": [new]}, {"new": RESULTS.model(row)})
    both = completed(run, RESULTS)
    errors = [new if old is row else old for old in RESULTS.rows("errors")]
    assert both.experiments == RESULTS.experiments | {"errors": errors}
    assert both.models.keys() ^ RESULTS.models.keys() == {"new", *row["models"]}
    assert completed(other := replace(run, preset="full"), RESULTS) == other


def test_no_earlier_row_stays_beside_a_model_that_was_trained_anew():
    row = RESULTS.row("errors", scenario="heat3d")
    run = Results(RESULTS.preset, {"errors": [row]}, {row["models"][0]: RESULTS.model(row)})
    assert RESULTS.rows("timings", scenario="heat3d")
    assert not completed(run, RESULTS).rows("timings", scenario="heat3d")


def test_a_name_stays_in_its_cell():
    assert markdown([["a"], ["|R|"]]) == "| a |\n| --- |\n| \\|R\\| |\n"


def test_results_of_another_version_are_refused(tmp_path):
    (path := tmp_path / "results.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 1"):
        Results.load(path)
