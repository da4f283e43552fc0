import subprocess
import sys

import torch

from picp_fast._utils import private

WITHOUT_PRIVATE_NAMES = """
import pkgutil, torch

def missing(name):
    raise AttributeError(name)

resolve, pkgutil.resolve_name = pkgutil.resolve_name, missing
import picp_fast as pf
from picp_fast._utils import private
pkgutil.resolve_name = resolve
assert len(private.MISSING) > 10 and not private.CAN_RECORD

model, x = pf.FNO(1, 1, (2, 2), width=4, layers=2), torch.randn(2, 1, 6, 6)
def results(model, x):
    tangent = torch.func.jvp(model, (x,), (x,))[1]
    return model(x), tangent, torch.autograd.grad(model(x).sum(), model.lift.weight)[0]
for actual, expected in zip(results(model, x), results(model.double(), x.double())):
    torch.testing.assert_close(actual, expected.float())
assert private.versions([x]) == []
assert pf.ops.kth_value(x, 1) == x.min()
"""


def test_this_torch_has_every_private_name():
    assert private.MISSING == []


def test_versions_count_changes_in_place():
    assert private.versions([torch.ones(1), torch.ones(1).add_(1)]) == [0, 1]


def test_results_are_right_without_any_private_name():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)
