"""Errors in the libraries' formats, with made-up figures. The causes are model-labelled."""


def classic(request, total, allocated, free, reserved, device=0):
    """The message of torch 1.4 to 2.0."""
    return (
        f'RuntimeError: CUDA out of memory. Tried to allocate {request} (GPU {device}; {total} '
        f'total capacity; {allocated} already allocated; {free} free; {reserved} reserved in '
        'total by PyTorch)\n'
    )


def modern(request, total, free, allocated, spare, between='', device=0, backend='CUDA'):
    """The message of torch 2.1 onward."""
    return (
        f'torch.OutOfMemoryError: {backend} out of memory. Tried to allocate {request}. GPU '
        f'{device} has a total capacity of {total} of which {free} is free. {between}Of the '
        f'allocated memory {allocated} is allocated by PyTorch, and {spare} is reserved by '
        'PyTorch but unallocated. If reserved but unallocated memory is large try setting '
        'PYTORCH_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n'
    )


def own(amount):
    return f'Including non-PyTorch memory, this process has {amount} memory in use. '


def process(pid, amount):
    return f'Process {pid} has {amount} memory in use. '


def traceback(file, source, function='run'):
    return (
        f'Traceback (most recent call last):\n  File "{file}", line 31, in {function}\n'
        f'    {source}\n'
    )


def progress(iteration, loss='0.8312', norm='4.1'):
    return (
        f'05/02 11:40:19 - mmengine - INFO - Epoch(train) [3][{iteration}/700]  lr: 2.0000e-04  '
        f'memory: 9120  grad_norm: {norm}  loss: {loss}  loss_cls: {loss}\n'
    )


FULL = classic('340.00 MiB', '15.78 GiB', '14.31 GiB', '88.00 MiB', '14.52 GiB')
BARE = 'RuntimeError: CUDA error: out of memory\n'
SCATTER = traceback('torch/nn/parallel/scatter_gather.py', 'return Scatter.apply(gpus, obj)') + BARE
MEMORY_LIMIT = (
    'CPU out of memory. Tried to allocate 2.0 MiB with 61.5 MiB of tensors in use; memory_limit '
    'allows 62.0 MiB.'
)
MIG = (
    'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at '
    '"../c10/cuda/CUDACachingAllocator.cpp":1154, please report a bug to PyTorch.\n'
)
SIGKILL = (
    'ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 0\n'
)
BAD_LABEL = (
    'Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], thread: [4,0,0] '
    'Assertion `t >= 0 && t < n_classes` failed.\n'
)
UNCLEAR = []


def log_of(*losses):
    return ''.join(progress(50 * (i + 1), loss) for i, loss in enumerate(losses))


def yolo_rows(*rows):
    return ''.join(
        f'{f"{epoch}/80":>11}{"5.31G":>11}{"".join(f"{cell:>11}" for cell in row)}{57:>11}{512:>11}'
        ': 100%|####| 90/90 [00:40<00:00,  2.21it/s]\n'
        for epoch, row in enumerate(rows, 1)
    )


def detector_log(*box_losses):
    return ''.join(
        f'05/02 11:40:19 - mmengine - INFO - Epoch(train) [1][{50 * (i + 1)}/700]  loss: 0.4100  '
        f'loss_cls: 0.4100  loss_bbox: {loss}\n'
        for i, loss in enumerate(box_losses)
    )


# name: (text, exactly its causes in order)
CASES = {
    'full': (FULL, ['batch-too-large']),
    'mig-slice': (MIG, ['batch-too-large']),
    'full-with-a-little-spare': (
        modern('20.00 MiB', '23.64 GiB', '6.00 MiB', '22.90 GiB', '260.00 MiB', own('23.62 GiB')),
        ['batch-too-large'],
    ),
    'cached-is-spare': (
        'CUDA out of memory. Tried to allocate 900.00 MiB (GPU 2; 10.92 GiB total capacity; '
        '6.80 GiB already allocated; 410.00 MiB free; 3.10 GiB cached)',
        ['fragmentation'],
    ),
    'fragmented': (
        modern('2.20 GiB', '44.35 GiB', '1.10 GiB', '30.00 GiB', '12.50 GiB', own('43.24 GiB')),
        ['fragmentation'],
    ),
    'unlisted-neighbour': (
        classic('64.00 MiB', '11.91 GiB', '1.40 GiB', '21.00 MiB', '1.46 GiB'),
        ['other-process'],
    ),
    'listed-neighbour': (
        modern(
            *('96.00 MiB', '39.50 GiB', '40.00 MiB', '8.20 GiB', '50.00 MiB'),
            process(611, '30.70 GiB') + own('8.75 GiB'),
        ),
        ['other-process'],
    ),
    'itself-seen-from-a-container': (
        modern(
            *('1.00 GiB', '22.19 GiB', '300.00 MiB', '18.60 GiB', '100.00 MiB'),
            process(7001, '21.89 GiB'),
        ).replace('capacity', 'capacty'),
        ['batch-too-large'],
    ),
    'itself-and-a-neighbour-from-a-container': (
        modern(
            *('200.00 MiB', '22.19 GiB', '90.00 MiB', '6.00 GiB', '100.00 MiB'),
            process(7001, '15.50 GiB') + process(7002, '6.60 GiB'),
        ),
        ['other-process'],
    ),
    'another-library-in-the-process': (
        modern('80.00 MiB', '23.64 GiB', '30.00 MiB', '1.20 GiB', '9.00 MiB', own('23.60 GiB')),
        UNCLEAR,
    ),
    'room-to-spare': (
        classic('50.00 MiB', '12.00 GiB', '1.10 GiB', '8.90 GiB', '1.20 GiB'),
        UNCLEAR,
    ),
    'cap': (
        classic(
            '500.00 MiB', '31.74 GiB', '15.50 GiB', '15.00 GiB', '15.87 GiB allowed; 15.60 GiB'
        ),
        ['process-cap'],
    ),
    'cap-not-reached': (
        modern(
            *('400.00 MiB', '31.74 GiB', '100.00 MiB', '9.00 GiB', '80.00 MiB'),
            own('9.60 GiB') + '28.57 GiB allowed; ',
        ),
        ['other-process'],
    ),
    'memory-limit': (f'RuntimeError: {MEMORY_LIMIT}', ['process-cap']),
    'larger-than-the-card': (
        modern('61.04 GiB', '15.56 GiB', '14.10 GiB', '900.00 MiB', '30.00 MiB', backend='XPU'),
        ['single-allocation'],
    ),
    'most-of-the-card': (
        classic('18.00 GiB', '23.69 GiB', '6.10 GiB', '16.30 GiB', '6.30 GiB'),
        ['single-allocation'],
    ),
    'exabyte': (
        'CUDA out of memory. Tried to allocate more than 1EB memory.',
        ['single-allocation'],
    ),
    'spilled-on-windows': (
        modern('30.00 MiB', '6.00 GiB', '0 bytes', '11.80 GiB', '140.00 MiB'),
        ['batch-too-large'],
    ),
    'device-as-a-raw-byte': (
        modern('700.00 MiB', '15.77 GiB', '90.00 MiB', '15.00 GiB', '70.00 MiB', device='\x01'),
        ['batch-too-large'],
    ),
    'cut-off-at-gpu': ('CUDA out of memory. Tried to allocate 74.00 MiB. GPU ', UNCLEAR),
    'cut-off-after-the-processes': (
        modern(
            *('96.00 MiB', '39.50 GiB', '40.00 MiB', '8.20 GiB', '50.00 MiB'),
            process(611, '30.70 GiB') + own('8.75 GiB'),
        ).split('Of the')[0],
        ['other-process'],
    ),
    'bce-target': (
        'RuntimeError: all elements of target should be between 0 and 1',
        ['not-memory'],
    ),
    'loss-tensor': ("{'loss_bbox': tensor(-inf, device='cuda:0')}", ['non-finite']),
    'async-allocator': (
        'torch.cuda.OutOfMemoryError: Allocation on device 1 would exceed allowed memory. (out of '
        'memory)\nCurrently allocated     : 10.90 GiB\nRequested               : 600.00 MiB\n'
        'Device limit            : 11.76 GiB\nFree (according to CUDA): 31.00 MiB\nPyTorch limit '
        '(set by user-supplied memory fraction)\n                        : 17179869184.00 GiB\n',
        ['batch-too-large'],
    ),
    'mps': (
        'RuntimeError: MPS backend out of memory (MPS allocated: 8.60 GiB, other allocations: '
        '390.00 MiB, max allowed: 9.07 GiB). Tried to allocate 256.00 MiB on private pool.',
        ['batch-too-large'],
    ),
    'mps-buffer': ('RuntimeError: Invalid buffer size: 43.95 GB', ['single-allocation']),
    'npu': (
        'NPU out of memory. Tried to allocate 1.10 GiB (NPU 5; 29.50 GiB total capacity; 28.00 GiB '
        'already allocated; 28.00 GiB current active; 400.00 MiB free; 28.40 GiB reserved in total '
        'by PyTorch)',
        ['batch-too-large'],
    ),
    'scatter': (SCATTER, ['other-process']),
    'thc': (
        'RuntimeError: cuda runtime error (2) : out of memory at THCGeneral',
        ['other-process'],
    ),
    'pinning': (
        'RuntimeError: Caught RuntimeError in pin memory thread for device 0.\nOriginal '
        + traceback('utils.py', 'data = pin(data)')
        + BARE,
        ['host-memory'],
    ),
    'cublas': ('RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED', UNCLEAR),
    'cudnn': ('RuntimeError: Unable to find a valid cuDNN algorithm to run', UNCLEAR),
    'cudnn-that-is-missing': (
        'Could not load library libcudnn_cnn_infer.so.8. Error: undefined symbol\n'
        'RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED',
        ['not-memory'],
    ),
    'cublas-after-a-bad-label': (
        BAD_LABEL + 'RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED',
        ['not-memory'],
    ),
    'bce-assertion': (
        'Loss.cu:94: operator(): block: [0,0,0], thread: [2,0,0] Assertion `input_val >= zero && '
        'input_val <= one` failed.\nRuntimeError: CUDA error: device-side assert triggered',
        ['non-finite'],
    ),
    'bad-address': (
        'RuntimeError: CUDA error: an illegal memory access was encountered',
        ['not-memory'],
    ),
    'windows-host': (
        'RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 8192 bytes.',
        ['host-memory'],
    ),
    'page-file': ('OSError: [WinError 1455] The paging file is too small', ['host-memory']),
    'python-host': (traceback('cache.py', 'blob = file.read()') + 'MemoryError\n', ['host-memory']),
    'opencv': (
        'cv2.error: (-4:Insufficient memory) Failed to allocate 36000000 bytes in function '
        "'OutOfMemoryError'",
        ['host-memory'],
    ),
    'killed': (progress(50) + 'Killed\n', ['host-memory']),
    'killed-in-chinese': (progress(50) + '已杀死\n', ['host-memory']),
    'killed-script': ('dist_train.sh: line 9: 5120 Killed   python train.py', ['host-memory']),
    'slurm': ('slurmstepd: error: Detected 1 oom-kill event(s) in StepId=88.0', ['host-memory']),
    'time-limit': ('JOB 88 CANCELLED AT 09:00 DUE TO TIME LIMIT\n' + SIGKILL, ['not-memory']),
    'sigkill-with-peers-complaining': (
        'RuntimeError: Connection closed by peer [10.0.0.2]:5100\n' + SIGKILL,
        ['host-memory'],
    ),
    'sigkill-after-the-real-error': (FULL + SIGKILL, ['batch-too-large']),
    'only-the-launcher': ('errors.ChildFailedError:\ntrain.py FAILED\nexitcode : 1', UNCLEAR),
    'shm': ('RuntimeError: unable to write to file </torch_91_22>: No space', ['shared-memory']),
    'descriptors': ('RuntimeError: received 0 items of ancdata', ['not-memory']),
    'matcher': ('ValueError: matrix contains invalid numeric entries', ['non-finite']),
    'nan-assertion': (
        traceback('match.py', 'assert torch.isfinite(cost).all()') + 'AssertionError\n',
        ['non-finite'],
    ),
    'other-assertion': (
        traceback('head.py', 'assert len(feats) == 5') + 'AssertionError\n',
        ['not-memory'],
    ),
    'anomaly': (
        "RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.",
        ['non-finite'],
    ),
    'nan-in-the-log': (progress(50) + progress(100, 'nan'), ['non-finite']),
    'loss-is-inf': ('Loss is inf, stopping training', ['non-finite']),
    'nan-then-out-of-memory': (progress(50, 'nan') + FULL, ['batch-too-large', 'non-finite']),
    'nan-after-a-space': (
        'Epoch: [4][ 30/500] Time 0.41 Loss nan (nan) Acc@1 0.00',
        ['non-finite'],
    ),
    'yolo-rows': (yolo_rows(('0.081', '0.04', '0.02'), ('nan',) * 3), ['non-finite']),
    'yolo-rows-rising': (yolo_rows((1.61, 2.52, 1.43), (1.72, 8412.5, 1.51)), ['divergence']),
    'yolo-rows-without-boxes': (yolo_rows(*[(0, 93.41, 0)] * 3), ['not-memory']),
    'blown-up': (log_of('1.2011', '0.9140', '57.3302', '90210.4418'), ['divergence']),
    'blown-up-with-exponents': (log_of('6.91e+00', '6.40e+00', '3.12e+07'), ['divergence']),
    'blown-up-before-the-paste': (log_of(*['84119035220713881.5000'] * 2), ['divergence']),
    'blown-up-then-nan': (log_of('1.2011', '7731.0420', 'nan'), ['divergence', 'non-finite']),
    'blown-up-then-out-of-memory': (
        log_of('1.2011', '7731.0420') + FULL,
        ['batch-too-large', 'divergence'],
    ),
    'no-boxes': (detector_log('0.0000', '0.0000', '0.0000'), ['not-memory']),
    'one-class': (log_of('0.2103', '0.0000', '0.0000', '0.0000'), ['not-memory']),
    'zero-from-an-overflow': (progress(1, '0.0', 'nan') * 3, ['non-finite']),
    'killed-beside-a-bar': (
        '[>>>  ] 310/900, 4.0 task/s, elapsed: 77s, ETA: 147sKilled',
        ['host-memory'],
    ),
    'key-error': (traceback('data.py', "x = row['bbox']") + "KeyError: 'bbox'", ['not-memory']),
    'unknown-memory-error': ('ResourceExhaustedError: OOM when making a tensor', UNCLEAR),
}
