import re

import pytest

from qa.support.examples import run


@pytest.mark.slow
def test_trainer_huggingface_learns_and_resumes_to_the_same_weights(tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    print(result := run("trainer_huggingface.py", "--output", whole).splitlines()[-1])
    assert float(re.fullmatch(r"accuracy (.*)% on 100 images", result)[1]) >= 95
    run("trainer_huggingface.py", "--output", resumed, "--resume", whole / "checkpoint-60")  # 10 steps into epoch 2
    assert not (resumed / "checkpoint-60").exists()
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
