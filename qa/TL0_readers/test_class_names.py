"""Labels can be turned back into names, and videos can be read from a folder that has no classes."""

import pytest

from pipeflow import DatasetError, Loader, fn, pipeline_def
from qa.support.datasets.media import moving_picture, write_video
from qa.support.files import write_tree


def pipeline(reader, **options):
    return pipeline_def(lambda: reader(**options), batch_size=8)()


@pytest.fixture
def root(tmp_path):
    video = write_video(tmp_path / "dog" / "0.mp4", [moving_picture(0)]).read_bytes()
    write_tree(
        tmp_path, dict.fromkeys([".ipynb_checkpoints/0.mp4", "ant/0.mp4", "ant/._0.mp4", "cat/notes.txt"], video)
    )
    return tmp_path


def test_class_names_are_those_of_the_labels(root):
    for reader, options in (fn.readers.file, {"file_filters": "*.mp4"}), (fn.readers.video, {"sequence_length": 1}):
        pipe = pipeline(reader, file_root=root, **options)
        assert pipe.class_names == ["ant", "cat", "dog"]
        assert next(iter(Loader(pipe)))[1].tolist() == [[0], [2]]
    with pytest.raises(ValueError, match="class folders"):
        print(pipeline(fn.readers.file, files=[root / "dog" / "0.mp4"]).class_names)


def test_videos_from_a_folder_or_a_glob(root):
    for filenames, count in (root, 2), (root / "d*" / "*.mp4", 1):
        assert pipeline(fn.readers.video, filenames=filenames, sequence_length=1).epoch_size().popitem()[1] == count
    with pytest.raises(DatasetError, match="no file matches"):
        pipeline(fn.readers.video, filenames=root / "cat", sequence_length=1).build()
