import inspect
import json
import logging
import os
import re
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from pipeflow import SampleError, SampleWarning, samplers
from pipeflow.plugin.lightning import ParquetDataModule, PetastormDataModule
from qa.support import ROOT
from qa.support.datasets.arrays import encoded, saved
from qa.support.server import Server
from qa.support.stored import cache  # noqa: F401
from qa.TL1_frameworks.lightning_job import trainer
from qa.TL1_frameworks.parquet_job import RowLinear, children, left_behind, write_points

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

ROWS = 101


@pytest.fixture
def module(tmp_path):
    """Makes modules over 101 rows in groups of 10, or over the columns given, and checks what their teardown leaves."""
    made, before = [], set(threading.enumerate())

    def make(columns=None, **arguments):
        folder = tmp_path / f"table{len(made) if columns else ''}"
        if columns:
            folder.mkdir()
            pq.write_table(pa.table(columns), folder / "part-0.parquet")
        elif not folder.exists():
            write_points(folder, ROWS, group=10)
        defaults = {"train_dir": folder, "val_dir": folder, "train_batch_size": 4, "reader_pool_type": "thread"}
        made.append(ParquetDataModule(**defaults | {"verbose": False} | arguments))
        return made[-1]

    yield make
    for data in made:
        data.teardown()
    assert not [name for name in left_behind(before) if not name.startswith(("fsspec", "asyncio"))]


def ids(loader, epochs=1):
    return [n for _ in range(epochs) for batch in loader for n in batch["id"].tolist()]


def first_batch(data):
    return next(iter(data.train_dataloader()))


def ranks_in_turn(loaders, epochs=1):
    return np.array([ids(loader, epochs) for loader in loaders]).T.ravel().tolist()


def test_horovods_arguments_in_their_places(tmp_path):
    names = """train_dir val_dir num_train_epochs has_val train_batch_size val_batch_size shuffle_size num_reader_epochs
        reader_pool_type reader_worker_count transform_spec inmemory_cache_all cur_shard shard_count schema_fields
        storage_options steps_per_epoch_train steps_per_epoch_val verbose debug_data_loader
        train_async_data_loader_queue_size val_async_data_loader_queue_size"""
    assert list(inspect.signature(PetastormDataModule).parameters)[:22] == names.split()
    url = write_points(tmp_path / "a", ROWS).as_uri()
    with pytest.warns(UserWarning, match="no use for label_columns"):
        data = PetastormDataModule(url, url, label_columns=["y"])
    assert (data.shuffle_size, data.reader_pool_type, data.reader_worker_count) == (1000, "process", 2)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert [{k: v.shape for k, v in batch.items()} for batch in loader] == [
            {"id": (32,), "x": (32, 3), "y": (32, 1)}
        ]
    data.teardown()


def test_a_url_gets_the_storage_options(module, tmp_path):
    with Server(write_points(tmp_path / "served", 12)) as server:
        options = {"headers": {"X-Team": "blue"}}
        data = module(train_dir=f"{server.url}/part-0.parquet", storage_options=options, shuffle_size=0)
        assert ids(data.train_dataloader(), 3) == list(range(12))
        assert b"x-team: blue" in server.last_request.lower()
        data.teardown()


@pytest.mark.parametrize(
    ("stage", "opened"), [("fit", ["train", "val"]), (None, ["train", "val"]), ("validate", ["val"]), ("test", [])]
)
def test_setup_opens_and_teardown_closes(module, stage, opened):
    data = module()
    data.setup(stage)
    loaders = dict(data.loaders)
    assert list(loaders) == opened
    assert all(map(ids, loaders.values()))
    data.teardown(stage)
    for loader in loaders.values():
        with pytest.raises(RuntimeError, match="closed"):
            ids(loader)


@pytest.mark.parametrize("pool", ["process", "thread"])
def test_a_failed_fit_leaves_nothing(module, pool):
    before, model = set(threading.enumerate()), RowLinear()
    model.on_train_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=2).fit(model, module(transform_spec=dict, reader_pool_type=pool, reader_worker_count=1))
    assert model.ids and not left_behind(before)


def test_validation_is_optional_and_in_order(module):
    data, model = module(has_val=False, val_dir="absent"), RowLinear()
    data.setup("fit")
    assert data.val_dataloader() is None and list(data.loaders) == ["train"]
    trainer(max_epochs=2).fit(model, data)
    assert (len(model.ids), model.validated) == (2, 0)
    assert ids(module(val_batch_size=7, steps_per_epoch_val=9).val_dataloader(), 2) == [n % ROWS for n in range(126)]


def test_columns_are_chosen_by_whole_names(module):
    columns = {name: [1, 2] for name in ("f1", "f2", "f10", "label", "label_2")}
    assert list(first_batch(module(columns, schema_fields=[r"f\d", "label"]))) == ["f1", "f2", "label"]
    assert list(first_batch(module(columns, transformation_removed_fields=["f1", "f2", "f10"]))) == ["label", "label_2"]


@pytest.mark.parametrize("shuffle_size", [0, 5])
def test_shards_share_each_pass_though_there_is_one_row_group(module, tmp_path, shuffle_size):
    job = {"train_dir": write_points(tmp_path / "one", ROWS), "shuffle_size": shuffle_size, "steps_per_epoch_train": 6}
    stream = ranks_in_turn([module(cur_shard=r, shard_count=3, **job).train_dataloader() for r in range(3)], epochs=5)
    assert len(stream) == 3 * 5 * 6 * 4
    passes = [stream[n * ROWS : (n + 1) * ROWS] for n in range(3)]
    assert [sorted(rows) for rows in passes] == [list(range(ROWS))] * 3
    assert len({tuple(rows) for rows in [*passes, range(ROWS)]}) == (4 if shuffle_size else 1)


@pytest.mark.parametrize("queue", [None, 0, 12, 2.5])
@pytest.mark.parametrize("transform", [None, dict])
def test_epochs_are_cut_from_one_stream_whatever_is_prefetched(module, queue, transform):
    job = {"train_async_data_loader_queue_size": queue, "transform_spec": transform, "steps_per_epoch_train": 7}
    loader = module(seed=3, **job).train_dataloader()
    assert len(loader) == 7 and [len(batch["id"]) for batch in loader] == [4] * 7
    next(iter(loader))  # leaving early loses nothing
    assert ids(loader, 10) == ids(module(seed=3, train_batch_size=312).train_dataloader())[32:]


def test_no_step_count_means_one_pass(module):
    assert len(module(steps_per_epoch_train=None, cur_shard=1, shard_count=2).train_dataloader()) == 13


def test_what_decides_the_shuffle(module, monkeypatch):
    def order(**arguments):
        return ids(module(train_batch_size=ROWS, **arguments).train_dataloader())

    assert order(seed=1) == order(seed=1) != order(seed=2) and order() != order()
    assert order(shuffle=False) == order(shuffle_size=0) == list(range(ROWS))
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert order() == order()


def test_a_block_shuffle_gives_each_rank_its_own_blocks(module, tmp_path):
    job = {"train_dir": write_points(tmp_path / "even", 120, 10), "shard_count": 3, "steps_per_epoch_train": 10}
    job["reader_options"] = {"sampler": samplers.BlockShuffle(10, window=2)}
    loaders = [module(cur_shard=rank, **job).train_dataloader() for rank in range(3)]
    passes = [np.array([ids(loader) for loader in loaders]) for _ in range(2)]
    for shards in passes:
        assert sorted(shards.ravel()) == list(range(120))
        assert [len(set(window // 10)) for window in shards.reshape(6, 20)] == [2] * 6
    assert (passes[0] != passes[1]).any()


@pytest.mark.parametrize("pool", ["process", "thread", "dummy"])
def test_the_transform_gets_decoded_rows(module, pool):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
    columns = {"id": range(4), "name": ["é", "", "ab", "c"], "raw": [b"\0\1\0"] * 4, "tags": [["x", "yz"]] * 4}
    columns |= {"image": list(map(encoded, pixels)), "zipped": [saved(p, np.savez_compressed) for p in pixels]}

    def transform(row):
        assert (type(row["id"]), row["raw"], row["tags"].tolist()) == (np.int64, b"\0\1\0", ["x", "yz"])
        row["image"][0] = 0
        return row | {"name": len(row["name"]), "half": 0.5, "zipped": torch.tensor(row["zipped"]).permute(2, 0, 1)}

    job = {"transformation": transform, "transformation_removed_fields": ["raw", "tags"], "shuffle": False}
    batch = first_batch(module(columns, reader_pool_type=pool, reader_worker_count=1, **job))
    assert list(batch) == ["id", "name", "image", "zipped", "half"]
    assert batch["name"].tolist() == [1, 0, 2, 1] and batch["half"].dtype == torch.float32
    assert np.array_equal(batch["zipped"], pixels.transpose(0, 3, 1, 2))
    assert np.array_equal(batch["image"][:, 1:], pixels[:, 1:]) and not batch["image"][:, 0].any()


@pytest.mark.parametrize("pool", ["process", "thread"])
def test_all_workers_transform_at_once(module, tmp_path, pool):
    (meeting := tmp_path / "meeting").mkdir()

    def transform(row):
        (meeting / str(threading.get_native_id())).touch()
        deadline = time.monotonic() + 60
        while len(list(meeting.iterdir())) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return {"pid": os.getpid()}

    loader = module(transform_spec=transform, reader_pool_type=pool, reader_worker_count=3).train_dataloader()
    pids, deadline = set(), time.monotonic() + 60
    # A process may still be busy with a prefetched step that was thrown away, while the others deliver.
    while len(pids) < (3 if pool == "process" else 1) and time.monotonic() < deadline:
        pids |= {str(pid) for _ in range(200) for batch in loader for pid in batch["pid"].tolist()}
    assert len(list(meeting.iterdir())) == 3
    assert pids == (children() if pool == "process" else {str(os.getpid())})


def test_prefetching_goes_on_alone_and_is_bounded(module):
    calls = []
    data = module(transform_spec=lambda row: calls.append(1) or row, train_async_data_loader_queue_size=12)
    first_batch(data)
    deadline = time.monotonic() + 30
    while len(calls) < 5 * 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.2)
    assert 5 * 4 <= len(calls) <= 13 * 4


@pytest.mark.parametrize("pool", ["process", "thread", "dummy"])
def test_a_workers_error_reaches_the_consumer_with_its_row(module, pool):
    job = {"shuffle_size": 0, "reader_pool_type": pool, "reader_worker_count": 1}
    loader = module(transform_spec=lambda row: {"id": 1 // (int(row["id"]) - 42)}, **job).train_dataloader()
    for _ in range(2):  # and asking again skips nothing
        with pytest.raises(SampleError, match=r"part-0.parquet\[42\]: the transform") as raised:
            ids(loader, 11)
        assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        (lambda row: None, "must return the row as a dict"),
        (lambda row: {"a": None if row["id"] == 2 else 1}, r"\[2\].*'a' is None"),
        (lambda row: {"a": "text"}, "a tensor cannot hold"),
        (lambda row: {f"a{row['id']}": 1}, r"\[1\].*for an earlier row"),
    ],
)
def test_a_transforms_mistakes(module, transform, complaint):
    with pytest.raises(SampleError, match=complaint):
        first_batch(module(transform_spec=transform, shuffle_size=0))


@pytest.mark.parametrize("shuffle_size", [0, 1])
def test_the_cache_loads_one_epoch_stops_reading_and_replays(module, shuffle_size):
    before, job = set(threading.enumerate()), {"steps_per_epoch_train": 5, "shuffle_size": shuffle_size, "seed": 0}
    noisy = {"transform_spec": lambda row: row | {"noise": np.random.random()}, "num_train_epochs": 3}
    loader = module(inmemory_cache_all=True, **job, **noisy).train_dataloader()
    epochs = [
        [row for b in loader for row in zip(b["id"].tolist(), b["noise"].tolist(), strict=True)] for _ in range(3)
    ]
    assert not left_behind(before)
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert len(set(map(tuple, epochs))) == (3 if shuffle_size else 1)
    assert sorted(n for n, _ in epochs[0]) == sorted(ids(module(**job).train_dataloader()))


def test_the_cache_is_limited_by_reader_epochs_and_safe_from_its_user(module):
    loader = module(inmemory_cache_all=True, num_reader_epochs=1, shuffle=False, steps_per_epoch_train=52)
    for batch in loader.train_dataloader():
        batch["id"].zero_()
    assert ids(loader.train_dataloader()) == [*range(ROWS), 0, 1, 2] * 2


@pytest.mark.parametrize("transform", [None, dict])
def test_types(module, transform):
    kinds = {"uint16": "int32", "uint32": "int64", "bool": "uint8", "int8": "int8", "float64": "float64"}
    columns = {kind: np.array([0, 1, 2**32 - 1, 9]).astype(kind) for kind in kinds}
    cells = {f"{kind} cells": [saved(np.full(2, value)) for value in columns[kind]] for kind in kinds}
    batch = first_batch(module(columns | cells, shuffle_size=0, transform_spec=transform))
    for kind, promoted in kinds.items():
        assert batch[kind].dtype == batch[f"{kind} cells"].dtype == getattr(torch, promoted)
        assert batch[kind].tolist() == batch[f"{kind} cells"][:, 1].tolist() == columns[kind].tolist()


def test_grey_images_have_no_channel_axis(module):
    pixels = np.random.default_rng(0).integers(0, 2**16, (4, 5, 6), np.uint16)
    columns = {"deep": list(map(encoded, pixels)), "grey": list(map(encoded, pixels.astype(np.uint8)))}
    batch = first_batch(module(columns, shuffle=False))
    assert np.array_equal(batch["deep"], pixels) and np.array_equal(batch["grey"], pixels % 256)


def test_validation_resumes_with_training_only(module):
    saved_from, resumed, validating = (module(val_batch_size=3) for _ in range(3))
    ids(saved_from.val_dataloader())
    for data, stage, expected in [(resumed, "fit", [3, 4, 5]), (validating, "validate", [0, 1, 2])]:
        data.setup(stage)
        data.load_state_dict(saved_from.state_dict())
        assert ids(data.val_dataloader()) == expected


def test_strings_and_nulls_raise(module):
    for strings in (["a"], [["a"]], [b"a"]):
        with pytest.raises(TypeError, match="'name' holds strings"):
            module({"id": [0], "name": strings}).setup()
    columns = {"id": [0, 1, None, 3, 4]}
    with pytest.raises(SampleError, match=r"\[2\].*has a null"):
        first_batch(module(columns, shuffle_size=0))
    assert ids(module(columns, shuffle_size=0, reader_options={"fill_value": 7}).train_dataloader()) == [0, 1, 7, 3]
    with pytest.warns(SampleWarning):
        rows = ids(module(columns, shuffle_size=0, on_error="replace").train_dataloader(), 5)
    assert len(rows) == 20 and all(row == n % 5 for n, row in enumerate(rows) if n % 5 != 2)


@pytest.mark.parametrize("more", [{}, {"transform_spec": dict}, {"inmemory_cache_all": True}], ids=str)
def test_a_batch_of_uneven_cells_is_a_list(module, more):
    cells = [[1], [2], [3, 4], [5], [6, 7], [8, 9]]
    job = {"train_batch_size": 2, "steps_per_epoch_train": 3, "shuffle": False}
    batches = [batch["cells"] for batch in module({"cells": cells}, **job, **more).train_dataloader()]
    assert list(map(type, batches)) == [torch.Tensor, list, torch.Tensor]
    assert [cell.tolist() for batch in batches for cell in batch] == cells


def test_logging(module, caplog):
    for arguments, expected in [({}, ""), ({"verbose": True}, "train has 101 rows.*closing train and val")]:
        (data := module(**arguments)).setup()
        data.teardown()
        assert re.fullmatch(expected, "\n".join(caplog.messages), re.DOTALL)
    module(debug_data_loader=True).setup()
    assert "readers.parquet" in caplog.text


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_reader_epochs": 2},
        {"val_dir": None},
        {"steps_per_epoch_train": -1},
        {"reader_pool_type": "fork"},
        {"cur_shard": 2, "shard_count": 2},
        {"shard_count": 2},
        {"on_error": "skip"},
        {"val_async_data_loader_queue_size": "8"},
        {"transformation": dict, "transform_spec": dict},
    ],
    ids=str,
)
def test_bad_arguments_are_named(module, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        module(**wrong)


def test_what_setup_refuses(module):
    lock = threading.Lock()
    with pytest.raises(TypeError, match='use reader_pool_type="thread"'):
        module(transform_spec=lambda row: lock and row, reader_pool_type="process").setup()
    with pytest.raises(ValueError, match="ContiguousShards shapes epochs"):
        module(reader_options={"sampler": samplers.ContiguousShards()}).setup()


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [860, 599, 818, 565, 209, 509]),
        ({"reader_options": {"sampler": samplers.BlockShuffle(50, 2)}}, [622, 648, 624, 793, 752, 620]),
        ({"inmemory_cache_all": True}, [778, 648, 689, 713, 900, 586]),
    ],
)
def test_a_seed_gives_the_rows_that_it_gave_in_the_first_release(module, more, expected):
    job = {"train_batch_size": 7, "steps_per_epoch_train": 45, "cur_shard": 1, "shard_count": 3, "seed": 5}
    assert ids(module({"id": range(1003)}, **job, **more).train_dataloader(), 3)[700:706] == expected


def test_a_state_resumes_on_other_ranks_and_batch_sizes(module):
    def loaders(ranks, **job):
        return [module(cur_shard=rank, shard_count=ranks, **job).train_dataloader() for rank in range(ranks)]

    whole, first = ids(module(seed=4, train_batch_size=300).train_dataloader()), loaders(2, seed=4)
    assert ranks_in_turn(first, 15) == whole[:120]
    for loader in (second := loaders(3, train_batch_size=5)):
        loader.load_state_dict(json.loads(json.dumps(first[1].state_dict())))
    shards = np.array([ids(loader, 12) for loader in second]).reshape(3, 12, 5)
    assert np.array_equal(np.sort(np.hstack(shards)), np.sort(np.reshape(whole[120:], (12, 15))))
    with pytest.warns(UserWarning, match="not restored.*different data set"):
        module({"id": [1, 2]}).train_dataloader().load_state_dict(first[0].state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
    ],
    ids=str,
)
def test_resuming_from_any_checkpoint_gives_the_same_weights(module, tmp_path, saving, options, cached):
    def fit(checkpoint=None, **more):
        model, data = RowLinear(), module(train_batch_size=12, steps_per_epoch_train=4, inmemory_cache_all=cached)
        trainer(max_epochs=3, **options, **more).fit(model, data, ckpt_path=checkpoint)
        return model

    saver = ModelCheckpoint(tmp_path / "saved", "{step:02}", save_top_k=-1, **saving)
    whole = fit(callbacks=[saver], enable_checkpointing=True)
    checkpoints = sorted((tmp_path / "saved").iterdir())[:-1]
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        resumed = fit(checkpoint)
        assert resumed.ids == whole.ids[int(checkpoint.stem[-2:]) :], checkpoint.name
        assert torch.equal(resumed.weights, whole.weights), checkpoint.name


def test_the_manual(tmp_path, monkeypatch, capsys):
    for name in ("train", "val"):
        write_points(tmp_path / name, ROWS, group=10)
    monkeypatch.chdir(tmp_path)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/petastorm.md").read_text(), re.DOTALL))
    exec(code, {"__name__": "manual"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code) != []
