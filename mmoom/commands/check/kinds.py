"""Each kind of finding: whether it is a fault, its title, and the fix. The keys are in the JSON."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    """`explains` are the kinds that follow from it. They aren't shown beside it."""

    is_fault: bool
    title: str
    fix: str
    explains: tuple[str, ...] = ()

    @property
    def is_of_a_sample(self) -> bool:
        return self in _OF_SAMPLES.values()


_OF_THE_SET_UP = {
    'class-names': Kind(
        True,
        'Class names that match nothing',
        "Spell the classes in the dataset's metainfo exactly as the annotations do.",
    ),
    'doubled-class': Kind(
        True,
        'Two categories with one name',
        'Roboflow adds a first category with no instance, named after the project. Rename or '
        'delete that one in each annotation file.',
        ('label', 'class-order', 'label-order'),
    ),
    'label-order': Kind(
        True,
        'Labels that mean another class than in train',
        'List the same categories in the same order in every annotation file. COCO labels follow '
        'the file, and not metainfo. With a folder for each class, give each split every folder. '
        'Masks that are stored alike need the same reduce_zero_label.',
        ('class-order',),
    ),
    'missing-category': Kind(
        True,
        'Fewer categories than the model can predict',
        "Give it all of train's categories, also those with no instance here. The metric raises "
        'IndexError once the model predicts another, which may be after several epochs.',
    ),
    'too-many-classes': Kind(
        True,
        'A head with classes that the evaluator has no category for',
        "Set each head's num_classes to the number of classes. In mmdet, it doesn't count the "
        'background. The metric raises IndexError once the model predicts a spare class.',
    ),
    'evaluator': Kind(
        True,
        'An evaluator that would raise an error',
        "Correct its settings or its file. Its ann_file isn't joined with data_root. COCO metrics "
        'need iscrowd and area in each annotation, and a segmentation to score masks.',
    ),
    'other-split': Kind(
        True,
        "An evaluator whose annotations aren't the dataset's",
        "Set the evaluator's ann_file to the file that the dataloader reads, with its data_root.",
    ),
    'ruined-score': Kind(
        True,
        'An evaluator under which a perfect model scores next to nothing',
        "The metric must get each object in the pixels of its image's file, with its real area and "
        'the category id that predictions have. Correct the annotations or the pipeline.',
    ),
    'wrong-id': Kind(
        True,
        'Ids that lead to the wrong image, category or annotation, or to none',
        'Make the ids unique, and write them alike in images, categories and annotations.',
        ('no-samples', 'no-targets', 'dropped-sample', 'unused-class', 'ruined-score'),
    ),
    'keypoint-count': Kind(
        True,
        'A head with another number of keypoints than the data',
        "Set it to the number of keypoints in the dataset's metainfo, or of its codec's heatmaps.",
    ),
    'all-ignored': Kind(
        True,
        'A dataset in which every instance is ignored',
        'The toolbox ignores crowds, difficult objects and masks that it cannot use. CVAT exports '
        'each brush mask as a crowd: set iscrowd to 0 for single objects.',
        ('no-targets', 'dropped-box', 'crowds'),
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
}
_OF_SAMPLES = {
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
    'zero-size': Kind(
        True,
        'Annotations that give an image no width or height',
        'labelImg saves 0 for some images. Write the real size: the toolbox drops or clips by it.',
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
    'instance-mask': Kind(
        True,
        'Bad instance masks',
        'Give each instance a list of polygons in pixels, or run lengths of the size of its image, '
        'as [height, width]. If the data has only boxes, use a model and a pipeline without masks.',
    ),
    'keypoints': Kind(
        True,
        'Bad keypoints',
        'Write x, y in pixels and a visibility for each keypoint of metainfo. For a skeleton of '
        'your own, give the dataset its own metainfo.',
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
}
_NOTES = {
    'unchecked': Kind(False, "Parts that couldn't be checked", 'The other findings still hold.'),
    'excluded': Kind(
        False,
        'Files that `exclude` leaves out of training',
        "They weren't checked. To check one, take it off the list.",
    ),
    'overlap': Kind(
        False, 'Images that are in train too', 'The score will be too good, unless you remove them.'
    ),
    'lower-score': Kind(
        False,
        'An evaluator under which a perfect model loses points',
        "Unless that is intended, give it a file with the dataset's images and annotations.",
    ),
    'spare-classes': Kind(
        False,
        'A head with more classes than the data',
        "In mmdet, num_classes doesn't count the background. Unless you need them, lower it.",
    ),
    'orphan': Kind(
        False,
        'Annotations that the toolbox drops, since their id matches nothing',
        'Correct the ids, unless you took those images or categories out on purpose.',
    ),
    'crowds': Kind(
        False,
        'Classes that are mostly crowds, which training ignores',
        'CVAT exports each brush mask as a crowd. Set iscrowd to 0 for single objects.',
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
    'dropped-mask': Kind(
        False,
        'Instances that the toolbox ignores for their masks',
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
    'outside-keypoint': Kind(
        False, 'Labelled keypoints outside the image', 'If they are not real, set visibility to 0.'
    ),
    'last-batch': Kind(
        False,
        'A last batch of one sample, on one GPU',
        "BatchNorm can't train on it where a map is 1x1. Set drop_last=True in the loader.",
    ),
    'largest': Kind(False, 'The largest samples', ''),
    'most-crowded': Kind(False, 'The most crowded samples', ''),
}
KINDS = {**_OF_THE_SET_UP, **_OF_SAMPLES, **_NOTES}
