"""Files, columns and digits that a reader cannot take are reported, and the advice works."""

import ast
import io
import re
import tarfile
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeflow import fn, types
from pipeflow import tfrecord as features
from pipeflow.errors import DataWarning
from qa.support.datasets.media import write_video
from qa.support.files import write_tree
from qa.support.reading import as_lists, as_texts, read, read_skipping
from qa.support.records import example, tar, tfrecord
from qa.support.stored import cache  # noqa: F401


def quietly(graph):
    with warnings.catch_warnings(action="error", category=DataWarning):
        return read(graph)


def advised(caught):
    message = next(str(each.message) for each in caught if each.category is DataWarning)
    return map(ast.literal_eval, re.findall(r"file_filters?=(\[.*?\])", message))


def shades(clips):
    return [round(clip.mean() / 50) for clip in clips]


def check_endings(graph, usual):
    """The folder has the shade 1 in the `usual` file, and 2 in one with another ending."""
    with pytest.warns(DataWarning, match="^1 files.*because of their endings") as caught:
        assert shades(read(graph)) == [1]  # the data set that earlier states name
    everything, as_before = advised(caught)
    assert shades(quietly(lambda: graph(file_filters=everything))) == [1, 2]
    assert shades(quietly(lambda: graph(file_filters=as_before))) == [1]
    usual.unlink()
    assert shades(quietly(graph)) == [2]


@pytest.mark.parametrize("argument", ["file_root", "filenames"])
def test_videos_with_other_endings(tmp_path, argument):
    write_tree(tmp_path, {"a/1.srt": "", "a/notes.txt": ""})
    for n, name in ((2, "a/2.h264"), (1, "a/1.mp4")):
        path = write_video(tmp_path / name, [np.full((16, 16, 3), 50 * n, np.uint8)] * 2)

    def graph(**options):
        outputs = fn.readers.video(**{argument: tmp_path}, sequence_length=2, **options)
        return outputs[0] if argument == "file_root" else outputs

    check_endings(graph, path)


def test_frames_with_other_endings(tmp_path):
    for n, name in ((2, "2.jfif"), (1, "1.jpg")):
        Image.new("L", (8, 8), 50 * n).save(path := tmp_path / name, "JPEG")
    check_endings(lambda **options: fn.readers.sequence(file_root=tmp_path, sequence_length=1, **options), path)


@pytest.mark.parametrize("root", ["", "images"])
@pytest.mark.parametrize(("image", "text"), [("b.jpg", "b.TXT"), ("b.dng", "b.txt"), ("val/b.jpg", "valid/b.txt")])
def test_yolo_labels_without_an_image(tmp_path, root, image, text):
    line = "3 0.5 0.5 1 1\n"
    notes = {"labels/classes.txt": "cat\n", "labels/empty.txt": "", "train.txt": "images/a.jpg\n"}
    write_tree(tmp_path, {"images/a.jpg": "A", "labels/a.txt": line, f"images/{image}": "B", **notes})
    assert quietly(lambda: fn.readers.yolo(file_root=tmp_path / root))[2][0].tolist() == [3]
    write_tree(tmp_path, {f"labels/{text}": line})
    with pytest.warns(DataWarning, match=f"^1 files of labels, such as .*labels/{text}"):
        read(lambda: fn.readers.yolo(file_root=tmp_path / root))


def test_photos_of_another_kind_in_a_tar(tmp_path):
    (path,) = write_tree(tmp_path, {"a.tar": tar({"a.jpg": b"A", "a.png": b"mask", "b.JPEG": b"B", "c.png": b"C"})})
    with pytest.warns(DataWarning, match="^2 members are left out.*JPEG, png.*add these to ext"):
        assert as_texts(read(lambda: fn.readers.webdataset(paths=path, ext="jpg"))) == ["A", "", ""]
    assert as_texts(quietly(lambda: fn.readers.webdataset(paths=path, ext="jpg;JPEG;png"))) == ["A", "B", "C"]


def test_symbolic_links_in_a_tar(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    write_tree(folder, {"a.jpg": "A"})
    for name in ("b.jpg", "b.txt"):
        (folder / name).symlink_to("a.jpg")

    def graph(dereference):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", dereference=dereference) as archive:
            archive.add(folder, "photos")
        (path,) = write_tree(tmp_path, {f"{dereference}.tar": file.getvalue()})
        return lambda: fn.readers.webdataset(paths=path, ext="jpg")

    with pytest.warns(DataWarning, match="^1 members.*symbolic links.*--dereference"):
        assert as_texts(read(graph(False))) == ["A"]
    assert as_texts(quietly(graph(True))) == ["A", "A"]


def tables(root, files):
    for name, columns in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), root / name)
    return lambda **options: lambda: fn.readers.parquet(files=root, **options)


def test_parquet_files_with_other_endings(tmp_path):
    names = ["a.parquet", "b.pqt", "c.dat", "d.dat", "e.parquet.1", "_f.dat"]
    reader = tables(tmp_path, {name: {"x": [n]} for n, name in enumerate(names)})
    expected = pa.dataset.dataset(tmp_path).to_table()["x"].to_pylist()
    write_tree(tmp_path, {"README.md": "text"})
    with pytest.warns(DataWarning, match="^3 Parquet files") as caught:
        assert as_lists(read(reader())["x"]) == [0, 1]
    (patterns,) = advised(caught)
    assert as_lists(quietly(reader(file_filter=patterns))["x"]) == expected


def test_columns_in_only_some_folders(tmp_path):
    reader = tables(tmp_path, {"k=1/a.parquet": {"x": [1], "k": [1]}, "k=2/j=5/a.parquet": {"x": [2]}})
    with pytest.warns(DataWarning, match=r"\['j'\] are in the names of only some"):
        assert {name: as_lists(values) for name, values in read(reader()).items()} == {"x": [1, 2], "k": [1, 2]}
    assert as_lists(quietly(reader(columns=["x", "j"], fill_value=-1))["j"]) == [-1, 5]


def test_a_first_parquet_file_without_columns(tmp_path):
    assert as_lists(quietly(tables(tmp_path, {"a.parquet": {}, "b.parquet": {"x": [1]}})())["x"]) == [1]


def test_decimal_ids_that_floats_cannot_hold(tmp_path):
    reader = tables(tmp_path, {"a.parquet": {"small": [Decimal(2**53 - 1)], "large": [Decimal(2**53 + 1)]}})
    assert as_lists(quietly(reader(columns="small"))["small"]) == [2**53 - 1]
    with pytest.warns(DataWarning, match="'large' has whole decimals"):
        read(reader())


@pytest.mark.parametrize("neighbour", ["2", "NA"])
@pytest.mark.parametrize(
    ("text", "dtype"), [("1e40", None), ("-3.5E+38", None), ("70000", types.FLOAT16), ("1e400", types.FLOAT64)]
)
def test_a_number_in_csv_that_is_too_large_for_its_type(tmp_path, neighbour, text, dtype):
    (path,) = write_tree(tmp_path, {"a.csv": f"x,y\n1,{neighbour}\n1,{text}\n1,-inf\n"})
    found, failures = read_skipping(lambda: fn.readers.csv(files=path, dtype=dtype, fill_value=2))
    assert as_lists(found) == [[1, 2], [1, -np.inf]]
    assert f"line 3, column 'y': '{text}' is not a value of float" in failures["a.csv[1]"]


def test_a_number_in_a_manifest_that_is_too_large(tmp_path):
    path, _ = write_tree(tmp_path, {"a.csv": "path,w\na.jpg,inf\na.jpg,NA\na.jpg,1e40\n", "a.jpg": "A"})
    with pytest.warns(DataWarning, match="^1 values of the column 'w', such as '1e40' in line 4"):
        read(lambda: fn.readers.manifest(path, path="path", columns="w", fill_value=0))


def test_notes_beside_records(tmp_path):
    notes = dict.fromkeys(["README.md", "README", "LICENSE"], "Some words about the data set.")
    write_tree(tmp_path, {"train-00000": tfrecord(example({"x": b"A"})), **notes})
    wanted = {"x": features.FixedLenFeature([], features.string)}
    assert as_texts(quietly(lambda: fn.readers.tfrecord(path=tmp_path, features=wanted))["x"]) == ["A"]
