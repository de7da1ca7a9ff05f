"""Nothing in a file is run, and a file's name is only ever text. The readers' own tests cover pickled arrays."""

import json
import os
import pickle
import struct
import subprocess
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageDraw

from pipeflow import fn, types
from pipeflow.cli import main
from qa.support.files import jpeg, write_tree
from qa.support.imaging import survivors
from qa.support.reading import as_lists, pipeline, read, read_skipping

EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\nshowpage\n%%EOF\n"


class Witness:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def npy(descr="'u1'", fortran="False", shape="(1, 2)"):
    header = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + b"\7\x08"


def test_a_strange_npy_header_is_not_run_and_costs_one_sample(tmp_path):
    call = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"
    shapes = call, f"{10**400} + 1j", r"b'\1\2'", f"({'1,' * 65})"
    files = [npy(), npy(descr=call), npy(fortran="'False'"), *(npy(shape=shape) for shape in shapes)]
    good, bad = survivors(files, lambda data: fn.decoders.numpy(data, dtype=types.UINT8, ndim=2))
    assert as_lists(good.values()) == [[[7, 8]]] and all("header is damaged" in error.reason for error in bad.values())
    assert not (tmp_path / "ran").exists()


def test_postscript_never_reaches_ghostscript(tmp_path, monkeypatch):
    pq.write_table(pa.table({"image": [EPS]}), tmp_path / "a.parquet")
    monkeypatch.setattr(subprocess, "Popen", lambda *arguments, **options: pytest.fail(f"started {arguments}"))
    assert "not a JPEG" in survivors([jpeg(), EPS])[1][1].reason
    assert bytes(read(lambda: fn.readers.parquet(file_root=tmp_path, decode_images=True))["image"][0]) == EPS


def test_pickles_in_a_parquet_schema_are_not_loaded(tmp_path):
    """Old versions of Arrow load the first, and Petastorm the second."""
    pickled = pickle.dumps(Witness(tmp_path / "unpickled"), protocol=0)
    extension = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": pickled}
    schema = pa.schema([pa.field("x", pa.int64(), metadata=extension)], {"dataset-toolkit.unischema.v1": pickled})
    pq.write_table(pa.table([[4, 5]], schema=schema), tmp_path / "a.parquet")
    assert as_lists(read(lambda: fn.readers.parquet(file_root=tmp_path))["x"]) == [4, 5]
    assert not (tmp_path / "unpickled").exists()


PLAYLISTS = {
    "list.ffconcat": "ffconcat version 1.0\nfile sound.aac\n",
    "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsound.aac\n#EXT-X-ENDLIST\n",
}


@pytest.mark.parametrize("name", PLAYLISTS)
def test_a_playlist_does_not_lead_to_other_files(tmp_path, name):
    import av

    with av.open(tmp_path / "sound.aac", "w", "adts") as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.sin(np.arange(16000, dtype=np.float32))[None], "fltp", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    (playlist,) = write_tree(tmp_path, {name: PLAYLISTS[name]})
    with av.open(playlist) as container:  # FFmpeg by itself does follow it
        assert next(container.decode(audio=0)).samples
    lines = (json.dumps({"audio_filepath": path, "text": ""}) for path in ("sound.aac", name))
    (manifest,) = write_tree(tmp_path, {"manifest.json": "\n".join(lines)})
    for graph in (
        lambda: fn.readers.nemo_asr(manifest_filepaths=manifest)[0],
        lambda: fn.decoders.audio(fn.readers.file(files=[tmp_path / "sound.aac", playlist])[0])[0],
    ):
        sounds, reasons = read_skipping(graph)
        assert len(sounds) == 1 and [name in source for source in reasons] == [True]


ODD = ["\033[2J\a", "two\nlines\r", '"];<script>{x}%s$(ls)', "\u202e猫", os.fsdecode(b"caf\xe9")]
SHOWN = [r"\x1b[2J\x07", r"two\nlines\r", ODD[2], r"\u202e猫", r"caf\udce9"]


@pytest.fixture
def odd_folder(tmp_path):
    """Each name is a class, with a good and a bad file."""
    write_tree(
        tmp_path,
        {f"{name}/{n}.jpg": data for name in ODD for n, data in enumerate([jpeg(), name.encode("utf-8", "replace")])},
    )
    return tmp_path


def decoding(root):
    return pipeline(lambda: fn.decoders.image(fn.readers.file(file_root=root)[0]), batch_size=10, on_error="skip")


def test_names_in_the_check_command(odd_folder, capsys):
    main(["check", str(odd_folder)])
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable() and all(f"  {name}/1.jpg: " in text for name in SHOWN)
    main(["check", str(odd_folder), "--json"])
    assert set(json.loads(capsys.readouterr().out)["classes"]) == set(ODD)


def test_names_in_warnings(odd_folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        (pipe := decoding(odd_folder)).run()
    messages = [str(warning.message) for warning in caught]
    assert "".join(messages).isprintable() and all(f"/{name}/1.jpg" in "".join(messages) for name in SHOWN)
    assert {error.source for error in pipe.failures} == {f"{odd_folder}/{name}/1.jpg" for name in ODD}


def test_names_in_previews(odd_folder, monkeypatch):
    lines, draw = [], ImageDraw.ImageDraw.text
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda pen, at, line, *rest: lines.append(line) or draw(pen, at, line, *rest)
    )
    decoding(odd_folder).preview(10)
    assert (text := "".join(lines)).isascii() and text.isprintable()
    assert all(name.replace("猫", r"\u732b") in text for name in SHOWN)


def test_names_in_graphs_and_traces(odd_folder, tmp_path):
    """These hold no names of data files, and a script's name only as text."""
    script = compile("lambda: fn.readers.file(file_root=root)[1]", "".join(ODD), "eval")
    pipe = pipeline(eval(script, {"fn": fn, "root": odd_folder}))
    (profile := pipe.profile(0)).save_trace(tmp_path / "trace.json")
    assert "".join(SHOWN) in repr(profile) and repr(profile).replace("\n", "").isprintable()
    for text in (*map(pipe.explain, ("text", "dot", "mermaid")), (tmp_path / "trace.json").read_text()):
        assert "readers.file" in text and "script" not in text and text.replace("\n", "").isprintable()
