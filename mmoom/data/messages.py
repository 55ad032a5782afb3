"""What the log says about bad data."""

from __future__ import annotations

from typing import Sequence

from mmoom.batch.samples import Sample, kinds_of
from mmoom.data.classes import WRONG_CLASS
from mmoom.data.files import DAMAGED_FILE, MISSING_FILE
from mmoom.utils.text import listed

CHECK_ADVICE = '`mmoom check CONFIG` lists all such samples, and how to fix them.'
DROP_LAST = (
    'To avoid such batches, set drop_last=True in the training loader, or in its batch_sampler if '
    'it has one.'
)
TO_GO_ON = 'To train without them, give NaNSkipHook or Guard a max_share, such as 0.5.'


def account_of(samples: Sequence[Sample], with_ranks: bool = False, most: int = 8) -> str:
    sentences = [
        f'{sample.name}{f" (rank {sample.rank})" * with_ranks}{_verb(sample)}'
        f'{" and ".join(sample.flaws)}.'
        for sample in samples[:most]
    ]
    more = len(samples) - len(sentences)
    return ' '.join(sentences + [f'There are {more} more.'] * bool(more))


def advice_on(samples: Sequence[Sample], from_a_config: bool) -> str:
    kinds = kinds_of(flaw for sample in samples for flaw in sample.flaws)
    advice = 'Fix or remove those samples.'
    if WRONG_CLASS in kinds:
        advice = 'Labels count from 0. Set num_classes to match the data, or correct the labels.'
    elif MISSING_FILE in kinds:
        advice = "Check the dataset's paths, such as data_root and data_prefix."
    return f'{advice} {CHECK_ADVICE}' if from_a_config else advice


def no_targets(iterations: int, class_names: Sequence[str], are_masks: bool) -> str:
    start = f'no sample of the first {iterations} iterations had a target'
    if are_masks:
        return (
            f'{start}: their masks hold only 0, or the ignored value 255. Most likely the masks '
            'mark objects with 255. They must hold class numbers: 0, 1, 2 and so on. '
            '`mmoom check CONFIG` reads them all.'
        )
    names = f' ({listed([repr(name) for name in class_names], most=5)})' if class_names else ''
    return (
        f'{start}, such as a box, so the model learns only background. Most likely the class '
        f"names in the dataset's metainfo{names} differ from those in the annotations, if only in "
        'upper and lower case. Or a transform filters every box out. `mmoom check CONFIG` tells '
        'which.'
    )


def _verb(sample: Sample) -> str:
    """A sample that wasn't loaded is named by its bad file."""
    return ' is ' if kinds_of(sample.flaws) & {MISSING_FILE, DAMAGED_FILE} else ' has '
