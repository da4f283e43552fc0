"""Train an FNO on neuraloperator's Darcy files and calibrate it: python examples/darcy_files.py FOLDER"""

import sys
from pathlib import Path

import torch

import picp_fast as pf
from picp_fast.training import relative_l2

# The files hold x (bool) and y, shaped (samples, 16, 16), with no channel axis.
stored = torch.load(Path(sys.argv[1]) / "darcy_train_16.pt", weights_only=True)
x, y = stored["x"][:, None], stored["y"][:, None]

torch.manual_seed(0)
order = torch.randperm(len(x))
training, calibration, test = order.tensor_split([len(x) * 6 // 10, len(x) * 8 // 10])

model = pf.FNO(1, 1, modes=(6, 6))
surrogate = pf.train(model, x[training], y[training], epochs=40, learning_rate=5e-3)
print(f"relative L2 error {relative_l2(surrogate(x[test]), y[test]).mean():.1%}")

# -div(a grad u) = 50 with a = 1 + 17 x. Points lie at i / 16, and the far boundaries are not stored.
physics = pf.Diffusion(
    coefficient=pf.Channel(0, scale=17, offset=1), source=50.0, boundary=pf.Dirichlet(0.0), layout="node-open"
)
for method, correct in ("standard", False), ("picp", False), ("auto", False), ("auto", True):
    predictor = pf.ConformalPredictor(surrogate, physics=physics, alpha=0.1, method=method, correct=correct)
    predictor.calibrate(x[calibration], y[calibration])
    metrics = predictor.evaluate(x[test], y[test])
    print(f"{method}, {correct=}: coverage {metrics.coverage:.1%}, mean width {metrics.mean_width:.4f}")
