"""The input of an RNN-T speech recogniser: spliced log-mel frames, in padded batches of similar length.

python speech_features.py [MANIFEST]
"""

import argparse

import numpy as np
import sample_data

from pipeflow import Loader, fn, math, pipeline_def, samplers

RATE, BANDS, SPLICE = 16000, 80, 3
WINDOW = np.hanning(321)[:-1]  # 20 ms of the periodic Hann window, as in librosa and torchaudio
FLOOR = -6.0  # in standard deviations: nothing is quieter than this


@pipeline_def(batch_size=4, seed=0)
def features(manifest, buckets=4):
    # Each batch comes from one bucket of durations, so little of it is padding.
    audio, text = fn.readers.nemo_asr(
        manifest_filepaths=manifest,
        sample_rate=RATE,
        read_sample_rate=False,
        sampler=samplers.Buckets(num_buckets=buckets),
        random_shuffle=True,
    )
    begin, length = fn.nonsilent_region(audio, cutoff_db=-60)
    audio = fn.preemphasis_filter(audio[begin : begin + length])

    spectra = fn.spectrogram(audio, nfft=512, window_length=len(WINDOW), window_step=160, window_fn=WINDOW, layout="tf")
    mel = fn.to_decibels(fn.mel_filter_bank(spectra, nfilter=BANDS, sample_rate=RATE), cutoff_db=-80)
    mel = math.max(fn.normalize(mel, axis_names="t", epsilon=1e-5), FLOOR)  # each band by itself

    # Three frames in a row become one, so the encoder takes a third of the steps.
    mel = fn.pad(mel, axis_names="t", shape=1, align=SPLICE, fill_value=FLOOR)  # each to its own next multiple
    spliced = fn.reshape(mel, shape=(-1, SPLICE * BANDS), layout="tf")

    # Zeros would look like sound, so pad with the floor. The loss needs both lengths.
    return {
        "features": fn.pad(spliced, fill_value=FLOOR),
        "frames": spliced.shape()[0],
        "text": fn.pad(text),
        "text_bytes": text.shape()[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", nargs="?", help="JSON lines with audio_filepath, duration and text")
    manifest = parser.parse_args().manifest or sample_data.make("speech") / "manifest.json"

    used = total = 0
    for batch in Loader(features(manifest)):
        count, frames, _ = batch["features"].shape
        used, total = used + batch["frames"].sum(), total + count * frames
        first = bytes(batch["text"][0, : batch["text_bytes"][0]]).decode()
        print(batch["features"].shape, batch["frames"], first)
    print(f"padding: {1 - used / total:.1%}")


if __name__ == "__main__":
    main()
