"""Expressions that run under both libraries.

`audio` is 10 s of float32 at 16 kHz; `spectrogram` and `mel` are float32 of layout "ft".
"""

_SPECTROGRAM = "fn.spectrogram({}, nfft=512, window_length=400, window_step=160)"
_MEL = "fn.mel_filter_bank({}, nfilter=80, sample_rate=16000)"
_DECIBELS = "fn.to_decibels({}, reference=1.0, cutoff_db=-100.0)"

CASES = {
    "preemphasis_filter": "fn.preemphasis_filter(audio)",
    "spectrogram": _SPECTROGRAM.format("audio"),
    "spectrogram, 400 points, tf": "fn.spectrogram(audio, window_length=400, window_step=160, layout='tf')",
    "power_spectrum": "fn.power_spectrum(audio, nfft=262144)",
    "mel_filter_bank": _MEL.format("spectrogram"),
    "mfcc": "fn.mfcc(mel, n_mfcc=20, normalize=True, lifter=22.0)",
    "to_decibels": "fn.to_decibels(mel, cutoff_db=-80.0)",
    "nonsilent_region": "fn.nonsilent_region(audio)[1]",
    "audio_resample": "fn.audio_resample(audio, in_rate=16000.0, out_rate=14400.0)",
    "log-mel chain": _DECIBELS.format(_MEL.format(_SPECTROGRAM.format("fn.preemphasis_filter(audio)"))),
}
