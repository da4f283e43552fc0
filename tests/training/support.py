from torch import nn

import picp_fast as pf


def train(model, x, y, **options):
    defaults = {"epochs": 4, "batch_size": 5, "checkpoint_seconds": 0, "progress": False}
    return pf.train(model, x, y, **defaults | options)


def stop_after(last):
    def on_epoch(epoch, _):
        if epoch == last:
            raise KeyboardInterrupt

    return on_epoch


def one_value_changed(samples):
    samples = samples.clone()
    samples[-1, -1, -1, -1] *= 1.001
    return samples


def with_dropout():
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.Dropout(0.3), nn.Conv2d(4, 1, 1))
