"""The errors are raised here by the libraries themselves, so their wording is the real one."""

import io

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.explaining import explain


def truncated_image():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, 'JPEG')
    Image.open(io.BytesIO(file.getvalue()[:1500])).load()


FAULTS = {
    'label': (lambda: F.cross_entropy(torch.ones(1, 3), torch.tensor([7])), 'num_classes'),
    'one-hot': (lambda: F.one_hot(torch.tensor([7]), 3), 'num_classes'),
    'embedding': (lambda: F.embedding(torch.tensor([7]), torch.ones(3, 2)), 'num_classes'),
    'truncated': (truncated_image, 'mmoom check'),
    'not-an-image': (lambda: Image.open(io.BytesIO(b'<html>')), 'mmoom check'),
    'missing': (lambda: Image.open('no/such/image.png'), 'mmoom check'),
    'not-read': (lambda: cv2.cvtColor(None, cv2.COLOR_BGR2RGB), 'mmoom check'),
    'no-samples': (lambda: np.concatenate([]), 'class names'),
    'lone-sample': (lambda: torch.nn.BatchNorm1d(2)(torch.ones(1, 2)), 'drop_last'),
}


@pytest.mark.parametrize('fault', FAULTS)
def test_an_error_from_bad_data_gets_the_step_that_finds_it(fault):
    fail, advice = FAULTS[fault]
    with pytest.raises((IndexError, RuntimeError, OSError, ValueError, cv2.error)) as error:
        fail()
    (finding,) = explain(error.exconly()).findings
    assert finding.cause == 'not-memory' and advice in finding.advice[0]


def test_a_missing_config_is_not_taken_for_an_image():
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'configs/net.py'"
    assert 'image' not in explain(error).as_text()
