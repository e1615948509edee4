from mlrun import nn


def net(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs[0], 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, outputs)
    )
