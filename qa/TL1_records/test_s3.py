"""S3, as moto serves it on loopback."""

import gzip
import logging
import traceback

import pytest

from pipeflow import DatasetError, Loader, SampleError, fn
from qa.support.files import write_tree
from qa.support.records import datum, write_formats, write_lmdb
from qa.support.stored import FORMATS, blobs, pipeline, read, read_bytes, samples_of

IMAGES = blobs(12)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A folder, its copy in a bucket, and the options that reach it."""
    moto, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
    folder = tmp_path_factory.mktemp("s3")
    write_formats(folder, IMAGES, range(12), shards=2)
    write_lmdb(folder / "db", [datum(image, n) for n, image in enumerate(IMAGES)])
    write_tree(folder, {f"images/class {n % 2}/é{n}.jpg": image for n, image in enumerate(IMAGES)})
    write_tree(folder, {"packed/0.tgz": gzip.compress((folder / "train-0.tar").read_bytes())})
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(variable, str(folder / "absent"))
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        options = {
            "key": "dummy",
            "secret": "hunter2",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        }
        bucket = s3fs.S3FileSystem(**options)
        bucket.mkdir("bucket")
        bucket.pipe({f"bucket/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()})
        yield folder, bucket, {"storage_options": options}
        server.stop()


@pytest.mark.parametrize("suffix", FORMATS)
def test_records(store, suffix):
    folder, _, options = store
    local = read_bytes(FORMATS[suffix], folder / f"*.{suffix}", random_shuffle=True)
    for path in (f"s3://bucket/*.{suffix}", f"s3://bucket/train-{{0..1}}.{suffix}"):
        assert read_bytes(FORMATS[suffix], path, random_shuffle=True, batch_size=5, **options) == local


def test_folders(store):
    folder, _, options = store
    for root in ("s3://bucket/images", "s3://bucket/images/"):
        assert read_bytes(fn.readers.file, file_root=root, **options) == read_bytes(
            fn.readers.file, file_root=folder / "images"
        )
    assert read_bytes(fn.readers.caffe, path="s3://bucket/db", **options) == read_bytes(
        fn.readers.caffe, path=folder / "db"
    )
    assert read_bytes(FORMATS["tar"], "s3://bucket/packed", **options) == read_bytes(
        FORMATS["tar"], folder / "train-0.tar"
    )


def test_a_replaced_object_is_indexed_again(store):
    folder, bucket, options = store
    for shard in ("train-0.tar", "train-1.tar"):  # of one size
        bucket.pipe("bucket/changing/a.tar", (folder / shard).read_bytes())
        found = read_bytes(FORMATS["tar"], "s3://bucket/changing/a.tar", cache_bytes=1 << 20, **options)
        assert found == read_bytes(FORMATS["tar"], folder / shard)


def test_an_object_that_is_replaced_during_a_run(store):
    folder, bucket, options = store
    bucket.pipe("bucket/replaced/a.tar", (folder / "train-0.tar").read_bytes())
    (pipe := pipeline(FORMATS["tar"], "s3://bucket/replaced/a.tar", **options)).build()
    bucket.pipe("bucket/replaced/a.tar", (folder / "train-1.tar").read_bytes())  # of the same size
    with Loader(pipe) as loader, pytest.raises(SampleError, match="has changed since the pipeline was made"):
        samples_of(loader)


def test_what_is_missing_is_named_without_credentials(store):
    folder, bucket, options = store
    with pytest.raises(DatasetError, match=r"No such file.*s3://bucket/absent\.rec") as at_build:
        read(FORMATS["rec"], "s3://bucket/absent.rec", **options)
    bucket.pipe("bucket/vanishing/a.rec", (folder / "train-0.rec").read_bytes())
    (pipe := pipeline(FORMATS["rec"], "s3://bucket/vanishing", **options)).build()
    bucket.rm("bucket/vanishing/a.rec")
    with Loader(pipe) as loader, pytest.raises(SampleError, match=r"vanishing/a\.rec, record 0.*No such") as later:
        samples_of(loader)
    shown = [*traceback.format_exception(at_build.value), *traceback.format_exception(later.value), pipe.explain()]
    assert "hunter2" not in "".join(shown)
