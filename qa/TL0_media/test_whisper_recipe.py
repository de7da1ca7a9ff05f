"""Whisper's features beside those of its own extractor."""

import numpy as np
import pytest

from pipeflow import GraphError, recipes
from pipeflow.testing.running import run_on


@pytest.mark.parametrize("bands", [80, 128])
def test_features_are_the_extractors(bands, data):
    soundfile, transformers = pytest.importorskip("soundfile"), pytest.importorskip("transformers")
    speech = soundfile.read(min((data / "audio" / "flac").glob("*.flac")), dtype="float32")[0]
    clips = [speech, np.resize(speech, 500_000), speech[:150], np.zeros(9, np.float32)]
    expected = transformers.WhisperFeatureExtractor(bands)(clips, sampling_rate=16_000).input_features
    got = run_on(lambda audio: recipes.whisper_log_mel(audio, n_mels=bands), clips)
    print(f"largest difference {abs(np.array(got) - expected).max():.2g}")
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_stereo_is_refused():
    with pytest.raises(GraphError, match="downmix=True"):
        run_on(recipes.whisper_log_mel, [np.zeros((9, 2), np.float32)])
