#!/usr/bin/env bash
# Installs the package into a clean environment outside the checkout, and runs the main job, the README's
# examples and the tutorial there.
# The arguments are a Python, the torch to install, and one of:
#   source    the last commit, from an sdist and from a git URL
#   wheel     a wheel in dist/, with no compiler
#   portable  the last commit from an sdist, with no compiler, and so without the kernels
set -euo pipefail
python=$1 torch=$2 kind=$3 repository=$(git rev-parse --show-toplevel) commit=$(git rev-parse HEAD)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH

cat > user.py <<'END'
import json
import pathlib
import sys
from importlib.resources import files
from typing import assert_type

import torch

import picp_fast as pf

assert bool(pf.ops.instruction_sets()) == (sys.argv[1] != "portable")
assert files("picp_fast").joinpath("py.typed").is_file()
x = torch.ones(1, 1, 16, 16)
assert_type(pf.Diffusion(source=1.0).solve(x), torch.Tensor)
assert pf.Surrogate.load("run/model.safetensors")(x).shape == x.shape
metrics = json.loads(pathlib.Path("run/metrics.json").read_text())
assert metrics["relative_l2"] < 0.2 and 0.85 < metrics["methods"]["auto"]["coverage"] < 0.95, metrics
END

logged() { "$@" > log 2>&1 || { cat log; return 1; }; }
# With none of this machine's programs: no compiler, CMake or make.
bare() { env -u CC -u CXX PATH="$folder/environment/bin" "$@"; }

make_sdist() {
  git clone --quiet --no-checkout "$repository" source
  git -C source checkout --quiet "$commit"
  "$python" -m venv tools
  tools/bin/pip install --quiet build
  logged tools/bin/python -m build --sdist --outdir . source
  rm -rf source
}

# The argument is how often the job must say that it runs the portable path.
run_job() {
  rm -rf run
  logged bare picp run darcy --out run --no-cache --resolution 16 --epochs 5
  test "$(grep -c 'without its C++ kernels' log)" = "$1" || { cat log; return 1; }
  logged bare python user.py "$kind"
}

follow_the_docs() {
  environment/bin/pip install --quiet "$torch" neuraloperator==2.0.0  # which the README accelerates
  for page in README.md docs/tutorial.md; do
    sed -n '/^```python$/,/^```$/{/^```/!p;}' "$repository/$page" > page.py
    test -s page.py
    bare python page.py
  done
}

"$python" -m venv environment
case $kind in
  source)
    make_sdist
    for source in ./*.tar.gz "git+file://$repository@$commit"; do
      logged environment/bin/pip uninstall --yes picp_fast
      environment/bin/pip install --quiet "$torch" "$source"
      run_job 0
    done
    # A type checker finds the package's annotations.
    environment/bin/pip install --quiet mypy
    environment/bin/mypy --strict user.py
    ;;
  wheel)
    bare pip install --quiet --no-index --no-deps --find-links "$repository/dist" --only-binary :all: picp_fast
    bare pip install --quiet "$torch" picp_fast  # its requirements
    test ! -e environment/lib/python*/site-packages/picp_fast.libs  # no library is bundled
    run_job 0
    ;;
  portable)
    make_sdist
    bare pip install --quiet "$torch" ./*.tar.gz
    run_job 1
    ;;
  *) echo "unknown kind of install: $kind" >&2; exit 2 ;;
esac
follow_the_docs
echo "works: $kind"
