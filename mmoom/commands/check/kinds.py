"""Each kind of finding: whether it is a fault, its title, and the fix. The keys are in the JSON."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    is_fault: bool
    title: str
    fix: str


KINDS = {
    'class-names': Kind(
        True,
        'Class names that match nothing',
        "Spell the classes in the dataset's metainfo exactly as the annotations do.",
    ),
    'no-samples': Kind(
        True,
        'A dataset with no samples',
        'Check data_root, data_prefix, ann_file, the file suffixes, the classes and filter_cfg.',
    ),
    'no-targets': Kind(
        True,
        'A dataset in which no sample has a target',
        'Check the class names. Masks must hold class numbers (0, 1, 2), and 255 is ignored.',
    ),
    'missing-file': Kind(
        True,
        'Missing files',
        'Check data_root and data_prefix, or take these samples out of the annotations.',
    ),
    'damaged-file': Kind(
        True,
        "Files that can't be decoded whole",
        'Copy them again from their source, or take these samples out.',
    ),
    'damaged-annotation': Kind(
        True, "Annotations that can't be read", 'Repair them, or take these samples out.'
    ),
    'wrong-size': Kind(
        True,
        "Sizes that differ from the annotation's",
        'Correct the size, and the boxes or mask with it. A swapped width and height often comes '
        "from the image's EXIF rotation.",
    ),
    'non-finite-box': Kind(True, 'Boxes with NaN or infinity', 'Correct or delete these boxes.'),
    'flipped-box': Kind(
        True,
        'Flipped boxes',
        'Put the smaller corner first, or make the sides positive. Check that the format is the '
        'one that the dataset reads: x1, y1, x2, y2 is not x, y, width, height.',
    ),
    'empty-box': Kind(
        True,
        'Boxes with no width or height',
        'Correct or delete these boxes. Many losses are infinite for them.',
    ),
    'outside-box': Kind(
        True,
        'Boxes outside the image',
        'Clip or delete these boxes. If the images were resized, scale the boxes too.',
    ),
    'label': Kind(
        True,
        "Labels that don't fit num_classes",
        "Labels count from 0. Correct them, or set each head's num_classes to match the data.",
    ),
    'mask-value': Kind(
        True,
        "Mask values that don't fit num_classes",
        'A mask has one channel of class numbers from 0. Correct it, or set num_classes, '
        'ignore_index or reduce_zero_label. Save masks as PNG, and resize them by nearest pixel.',
    ),
    'pixel-range': Kind(
        True,
        'Pixel values unlike the rest',
        'Convert these images to the range and bit depth of the others.',
    ),
    'channels': Kind(
        True,
        'Channel counts unlike the rest',
        "Convert these images, or load all with color_type='color'.",
    ),
    'pipeline': Kind(
        True,
        'Samples on which the pipeline fails',
        'Correct the sample, or the transform that the error names.',
    ),
    'converted': Kind(
        False,
        'Files of another format than the rest, which the loader converts',
        'Look at them: a 16-bit image may come out nearly black.',
    ),
    'dropped-class': Kind(
        False,
        'Annotations that the toolbox drops, since their class is not in metainfo',
        'If you want to train on them, add their classes to metainfo, and raise num_classes.',
    ),
    'dropped-box': Kind(
        False,
        'Boxes that the toolbox drops or ignores',
        'Correct them if they mark real objects.',
    ),
    'dropped-sample': Kind(
        False,
        'Samples that the toolbox filters out',
        'filter_cfg decides: by filter_empty_gt and min_size.',
    ),
    'unused-class': Kind(False, 'Classes with no instance here', 'Check that this is intended.'),
    'class-order': Kind(
        False,
        'Classes in another order than the labels',
        'Labels follow the data, so the log will show wrong names. List the classes in its order.',
    ),
    'overhang': Kind(
        False, 'Boxes that stick out of the image a little', 'Training takes them as they are.'
    ),
    'last-batch': Kind(
        False,
        'A last batch of one sample, on one GPU',
        "BatchNorm can't train on it where a map is 1x1. Set drop_last=True in the loader.",
    ),
    'largest': Kind(False, 'The largest samples', ''),
    'most-crowded': Kind(False, 'The most crowded samples', ''),
}
