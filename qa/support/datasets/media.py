"""Small sounds, videos and folders of frames."""

import json
from fractions import Fraction

import numpy as np
from PIL import Image


def moving_picture(number, height=48, width=64):
    """Smooth waves that drift, so that encoders use prediction, and that differ clearly from frame to frame."""
    y, x, c = np.ogrid[:height, :width, :3]
    return (128 + 100 * np.sin((x + 2 * number) / 9 + c) * np.cos((y - number) / 7)).astype(np.uint8)


def write_video(path, frames, codec="libx264", *, ticks=None, pixels="yuv420p", muxer=None, **options):
    """`frames` are RGB arrays, at 25 a second or at `ticks` twenty-fifths of a second."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    if codec == "libx264":  # otherwise its vectorised rate control gives other bytes on other processors
        options["x264opts"] = "cpu-independent=1"
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=25, options=options)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt, encoder.thread_count = frames[0].shape[:2], pixels, 1
        for tick, picture in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_examples(folder):
    import soundfile

    (folder / "sounds" / "speaker").mkdir(parents=True)
    lines = []
    for n in range(7):
        name = f"speaker/{n}.{'flac' if n % 2 else 'wav'}"
        samples = np.random.default_rng(n).uniform(-0.5, 0.5, (800 + 90 * n, 1 + n % 2))
        soundfile.write(folder / "sounds" / name, samples, 8000)
        lines.append(json.dumps({"audio_filepath": name, "duration": len(samples) / 8000, "text": f"number {n}"}))
        frames = [moving_picture(9 * n + f, 16, 16 + 2 * n) for f in range(6)]
        write_video(folder / "videos" / f"class{n // 4}" / f"{n}.mp4", frames)
        (folder / "frames" / f"clip{n}").mkdir(parents=True)
        for f, frame in enumerate(frames[:3]):
            Image.fromarray(frame).save(folder / "frames" / f"clip{n}" / f"{f}.png")
    (folder / "sounds" / "manifest.json").write_text("\n".join(lines))
