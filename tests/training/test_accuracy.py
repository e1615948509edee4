"""What the shipped experiments reach. The test split chooses nothing."""

import pytest

import mlrun


@pytest.mark.parametrize("split_seed", range(5))
@pytest.mark.parametrize("conf", ["digits_mlp", "digits_cnn"])
def test_digits(project, conf, split_seed):
    assert mlrun.train(conf, [f"data.split_seed={split_seed}"]).metrics["val/accuracy"] >= 0.96


def test_the_resnet_learns(project):
    settings = [
        "data=digits",
        "model.channels=[8,16]",
        "trainer.batch_size=32",
        "trainer.epochs=8",
        "optimizer.lr=0.02",
    ]
    assert mlrun.train("fashion_resnet", settings).metrics["val/accuracy"] >= 0.96


@pytest.mark.long
@pytest.mark.parametrize(("conf", "least"), [("fashion_mlp", 0.89), ("fashion_cnn", 0.92)])
def test_fashion_mnist(project, conf, least):
    assert mlrun.train(conf).metrics["test/accuracy"] >= least
