"""Name a sample without loading it, since loading it may be what kills or blocks a process."""

from __future__ import annotations

from contextlib import suppress
from typing import Any


def name_of_sample(dataset: Any, index: Any) -> str:
    with suppress(Exception):
        record = dataset.get_data_info(index)
        path = record.get('img_path') or record['filename']
        return f'{path} (sample {index})'
    with suppress(Exception):  # mmdet's MultiImageMixDataset has the indices of the one it wraps
        if hasattr(dataset, 'update_skip_type_keys'):
            return name_of_sample(dataset.dataset, index)
    return f'sample {index} of the dataset'
