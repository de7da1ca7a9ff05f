import functools
import logging
import threading

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import pipeflow
from pipeflow.plugin.lightning import DataModule
from pipeflow.plugin.pytorch import Loader
from qa.support.handover import descend, regression, streamed
from qa.TL1_frameworks.contract import test_the_manual  # noqa: F401
from qa.TL1_frameworks.lightning_job import Linear, trainer

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def framework():
    return type("Framework", (), {"plugin": "lightning"})


def fit(checkpoint=None, validate=False, **options):
    """Three epochs of 4 steps."""
    model, validation = Linear(), Loader(regression(20)) if validate else None
    trainer(max_epochs=3, **options).fit(model, Loader(regression(30)), validation, ckpt_path=checkpoint)
    return model


def test_the_trainer_sees_each_epoch_once():
    reference, model = pipeflow.Loader(regression(30)), fit(validate=True)
    expected = descend(batch for _ in range(3) for batch in reference)
    np.testing.assert_allclose(model.weights.detach(), expected, rtol=0, atol=1e-5)
    assert model.validated == 2 * 8 + 3 * 20  # the sanity check leaves its epoch early


def test_a_loader_without_a_length():
    batches, model = list(pipeflow.Loader(regression(30))), Linear()
    trainer(max_epochs=3).fit(model, Loader(streamed(batches)), Loader(streamed(batches)))
    np.testing.assert_allclose(model.weights.detach(), descend(batches * 3), rtol=0, atol=1e-5)
    assert model.validated == 2 * 8 + 3 * 30


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"validate": True}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": True}, {"limit_train_batches": 3}),
        ({"save_on_train_epoch_end": False}, {"validate": True}),
        ({"save_on_train_epoch_end": False}, {"validate": True, "val_check_interval": 2}),
    ],
    ids=str,
)
def test_resuming_from_any_checkpoint_gives_the_same_weights(tmp_path, saving, options):
    saver = ModelCheckpoint(tmp_path, "{step:02}", save_top_k=-1, **saving)
    whole = fit(callbacks=[saver], enable_checkpointing=True, **options)
    checkpoints = sorted(tmp_path.iterdir())[:-1]
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        resumed = fit(checkpoint, **options)
        assert resumed.seen == whole.seen[int(checkpoint.stem[-2:]) :], checkpoint.name
        assert torch.equal(resumed.weights, whole.weights), checkpoint.name


@pytest.mark.parametrize("validate", [False, True])
def test_the_data_module_runs_each_stage_and_leaves_no_thread(validate):
    before, small = set(threading.enumerate()), functools.partial(regression, 20)
    data = DataModule(lambda: regression(30), small if validate else None, predict=small, last_batch="drop")
    model, runner = Linear(), trainer(max_epochs=2, num_sanity_val_steps=0)
    runner.fit(model, data)
    assert ([len(batch) for batch in model.seen], model.validated) == ([8] * 6, 40 * validate)
    assert [len(batch) for batch in runner.predict(model, data)] == [8, 8, 4]
    assert not data.loaders and set(threading.enumerate()) <= before
    with pytest.raises(ValueError, match="has no test pipeline"):
        data.test_dataloader()


def test_the_data_module_refuses_what_cannot_be_sharded():
    with pytest.raises(TypeError, match="train must be a function that returns a Pipeline"):
        DataModule(regression())
    data = DataModule(lambda shard_id, num_shards: regression())
    data.trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    with pytest.raises(pipeflow.GraphError, match="pass shard_id and num_shards on"):
        data.train_dataloader()
