import math
import os

import pytest
import torch

from examples import full_gpu, half_precision_matcher, text_encoder
from tests.memory.test_cuda import GIB, stand_in_gpus, stand_in_nvml


def test_the_text_encoders_own_input_is_split_with_the_same_result(capsys, caplog):
    assert text_encoder.main() < 1e-6
    assert 'even one image fails' in capsys.readouterr().out
    assert 'TextEncoder.forward batch 1 ran out of memory, and was split' in caplog.text


def test_a_bare_error_in_scatter_says_that_a_smaller_batch_will_not_help(capsys):
    full_gpu.main()
    assert "A smaller batch won't help" in capsys.readouterr().out


def test_it_points_at_the_device_that_is_full(capsys, monkeypatch):
    explain = 'mmoom.oom.evaluation.explain_out_of_memory'
    from mmoom.oom.explain import explain_out_of_memory

    def with_stand_in_gpus(*args):
        stand_in_gpus(monkeypatch, (12, 3), (0.01, 0))
        stand_in_nvml(monkeypatch, {0: {}, 1: {4242: 15 * GIB, os.getpid(): GIB // 2}})
        return explain_out_of_memory(*args)

    monkeypatch.setattr(explain, with_stand_in_gpus)
    full_gpu.main()
    assert 'GPU 1 is full' in capsys.readouterr().out


def test_an_overflow_in_a_matcher_trains_in_fp32_and_names_the_layer(capsys, caplog):
    if not torch.cuda.is_available() and not hasattr(torch.amp, 'GradScaler'):
        pytest.skip('this torch has no float16 autocast for the CPU')
    assert all(map(math.isfinite, half_precision_matcher.main()))
    assert 'skipped: True' not in capsys.readouterr().out
    assert 'iteration 3 was run again in fp32' in caplog.text
    assert 'The first non-finite output came from widen (Linear)' in caplog.text
