"""Advice that several findings share.

A step that names a hook is left out for a user who has that hook, so it says nothing else.
"""

SMALLER_STEP = (
    'Use mixed precision, or a smaller batch with gradient accumulation, or smaller inputs.'
)
USE_LESS = (
    'Add AutoBatchHook: it recomputes or offloads activations, and the result stays the same.',
    SMALLER_STEP,
    '`mmoom fit CONFIG` measures the largest batch that fits.',
    'with_cp=True in a backbone, or torch.utils.checkpoint, lets a larger batch fit.',
    'If it ran for a long time first, add MemoryLeakHook to look for a leak.',
)
FREE_THE_DEVICE = (
    'Run nvidia-smi, then stop the process that holds the memory or pick a free GPU with '
    'CUDA_VISIBLE_DEVICES.',
    "If those are this job's own ranks, set each rank's device before its first CUDA call, and "
    "load checkpoints with map_location='cpu'.",
)
SHRINK_THE_TENSOR = (
    "Print the shapes at the traceback's last line: look for an unintended broadcast, an "
    'all-pairs matrix or a huge input.',
    'Compute that tensor in chunks. A smaller batch helps only if the batch is one of its '
    'dimensions.',
)
DEFRAGMENT = (
    'Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (torch 2.1 or later, on Linux), '
    'or else max_split_size_mb:128.',
    "Pad inputs to fewer different sizes. empty_cache() won't help: torch tried that.",
)
RAISE_THE_CAP = (
    'Raise or remove the cap: set_per_process_memory_fraction, or memory_limit.',
    SMALLER_STEP,
)

MORE_RAM = "Raise the job's or container's memory limit."
USE_LESS_RAM = (
    'Lower num_workers and prefetch_factor, and turn off dataset caches: each worker has a copy.',
    'If memory grows during the run, add MemoryLeakHook to find what holds it.',
    MORE_RAM,
)

FIND_BAD_SAMPLES = (
    '`mmoom check CONFIG` lists bad files, boxes, labels and masks, and how to fix them.'
)
CHECK_LABELS = (
    'Check that labels lie in 0 to num_classes - 1, and indices within their tensors. In masks, '
    'any other value must be the ignore_index.'
)
CHECK_CLASS_NAMES = (
    "Check that the class names in the dataset's metainfo are those of the annotation file, "
    'letter for letter, and that no transform filters every target out.'
)
FIND_THE_KERNEL = (
    'Run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to get the line that really failed.'
)
MATCH_THE_LIBRARIES = (
    'Install a torch that is built for this GPU and driver, and take any other CUDA or cuDNN out '
    'of LD_LIBRARY_PATH.'
)

LEAVE_IT_OUT = 'Add NaNSkipHook: it names such a sample, and trains on without it.'
WITHOUT_WORKERS = (
    'Set num_workers=0 and persistent_workers=False, to see the failure in one process.'
)

SAVE_ON_A_SIGNAL = (
    'Add ResumeHook: it saves on such a signal, and --resume then ends with the same weights.'
)
OUTLIVE_A_KILL = (
    'Add ResumeHook: it saves by the clock, so a process that is killed loses little, and resumes '
    'to the same weights.'
)
REPLACE_WORKERS = (
    'Add ResumeHook: it replaces a dead worker, and names and leaves out a sample that kills two.'
)
LOG_THE_HANG = (
    'Add ResumeHook: it logs a hang early, with what each rank and worker is waiting for.'
)

LEAVE_FP16 = 'Under fp16, use bfloat16, or run the layer that overflows in fp32.'
LOWER_THE_RATE = 'Lower the learning rate, lengthen the warm-up or clip gradients.'
FIND_THE_NAN = (
    'Add NaNSkipHook: it skips the batch, and names the sample and the first layer at fault.',
    FIND_BAD_SAMPLES,
    LEAVE_FP16,
    'If the loss grew first, lower the learning rate, lengthen the warm-up or clip gradients.',
)
STOP_DIVERGING = (
    'Add DivergenceHook, and resume from a checkpoint from before the loss rose. It skips spikes, '
    'rewinds, and lowers the learning rate if needed.',
    f"{LOWER_THE_RATE} A config's rate suits the total batch that it was made for: with fewer "
    'GPUs or a smaller batch, scale it down as much.',
    'One bad sample can start it too: `mmoom check CONFIG` looks for those.',
)
