#!/usr/bin/env bash
# Installs the last commit from a wheel, from an sdist and from a git URL, each into a clean environment outside the
# checkout, and runs the main job there. The arguments are a Python and the torch to install.
set -euo pipefail
python=$1 torch=$2 repository=$(git rev-parse --show-toplevel) commit=$(git rev-parse HEAD)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH

git clone --quiet --no-checkout "$repository" source
git -C source checkout --quiet "$commit"
"$python" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --sdist --wheel --outdir dist source > build.log || { cat build.log; exit 1; }
rm -rf source

cat > user.py <<'END'
import json
import pathlib
from importlib.resources import files
from typing import assert_type

import torch

import picp_fast as pf

assert files("picp_fast").joinpath("py.typed").is_file()
x = torch.ones(1, 1, 16, 16)
assert_type(pf.Diffusion(source=1.0).solve(x), torch.Tensor)
assert pf.Surrogate.load("run/model.safetensors")(x).shape == x.shape
metrics = json.loads(pathlib.Path("run/metrics.json").read_text())
assert metrics["relative_l2"] < 0.2 and 0.85 < metrics["methods"]["auto"]["coverage"] < 0.95, metrics
END

for source in dist/*.whl dist/*.tar.gz "git+file://$repository@$commit"; do
  "$python" -m venv --clear environment
  environment/bin/pip install --quiet "$torch" "$source"
  rm -rf run
  environment/bin/picp run darcy --out run --no-cache --resolution 16 --epochs 5 > run.log 2>&1 || { cat run.log; exit 1; }
  environment/bin/python user.py
  echo "works: $source"
done

# A type checker finds the package's annotations.
environment/bin/pip install --quiet mypy
environment/bin/mypy --strict user.py
