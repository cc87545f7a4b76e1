"""A training step. The model and optimizer are arguments, so their updates are evaluated and timed too."""

import mlx.core as mx
import pytest
from mlx import nn, optimizers


def loss_of(model, inputs, targets):
    return nn.losses.mse_loss(model(inputs), targets)


def step(model, optimizer, inputs, targets):
    loss, gradients = nn.value_and_grad(model, loss_of)(model, inputs, targets)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.mlx_benchmark(tokens=64, max_memory="32MB", tolerance="10%")
def test_training_step(mlx_benchmark):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 8))
    inputs, targets = mx.random.normal((64, 128)), mx.random.normal((64, 8))

    first_loss = mlx_benchmark(step, model, optimizers.Adam(1e-4), inputs, targets)

    assert loss_of(model, inputs, targets) < first_loss
