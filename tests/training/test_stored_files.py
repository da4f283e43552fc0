"""Files that released versions wrote must open for ever. Add files for a new version; never replace these."""

import shutil
from pathlib import Path

import pytest
import torch

import picp_fast as pf
from picp_fast._utils.hashes import sample_hashes
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:these weights do not record the grid")

STORED = Path(__file__).parent / "stored"
# Small integers, so that the data have the same bits on every machine.
X = (torch.arange(5 * 2 * 4 * 3) * 7 % 11 + 1.0).view(5, 2, 4, 3)
Y = X[:, :1] + 2 * X[:, 1:].roll(1, 2)
# What the trained surrogate gave for X[0] when it was stored.
PREDICTION = torch.tensor(
    [
        [19.39469, 18.14823, 21.6082],
        [21.96045, 18.67475, 18.16594],
        [21.3653, 15.60056, 21.71333],
        [18.36564, 19.38392, 18.74733],
    ]
)


def train(checkpoint, **options):
    """The stored run. Its checkpoint was taken after epoch 2, and its surrogate at the end."""
    model = pf.FNO(2, 1, modes=(1, 2), width=2, layers=2, padding=1)
    surrogate = pf.Surrogate(model, [pf.Log([0]), pf.Normalize(2, 3)], pf.Normalize(per_point=True))
    return pf.train(
        surrogate, X, Y, epochs=5, learning_rate=0.05, checkpoint=checkpoint, progress=False, **options
    )


def test_a_version_1_surrogate_predicts_as_it_did():
    surrogate = pf.Surrogate.load(STORED / "surrogate-1.safetensors")
    assert relative_error(surrogate(X)[0, 0], PREDICTION) < 1e-5


def test_a_version_2_surrogate_also_knows_its_training_samples():
    surrogate = pf.Surrogate.load(STORED / "surrogate-2.safetensors")
    assert relative_error(surrogate(X)[0, 0], PREDICTION) < 1e-5
    assert torch.equal(surrogate.trained_on, sample_hashes(Y).unique())


def test_a_version_1_checkpoint_resumes_as_it_did(tmp_path):
    epochs = []
    path = shutil.copy(STORED / "checkpoint-1.safetensors", tmp_path)
    surrogate = train(path, on_epoch=lambda epoch, _: epochs.append(epoch))
    assert epochs == [3, 4, 5]
    assert relative_error(surrogate(X)[0, 0], PREDICTION) < 1e-5
