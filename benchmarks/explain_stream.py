"""Time `mmoom explain` on large logs, and measure its memory.

python3 -m benchmarks explain_stream [MEGABYTES ...]
"""

from __future__ import annotations

import json
import subprocess
import sys
import time

import psutil

PROGRESS = (
    '05/02 11:40:19 - mmengine - INFO - Epoch(train) [3][150/700]  lr: 2.0000e-04  eta: 1:02:03  '
    'time: 0.4120  data_time: 0.0110  memory: 9120  loss: 0.8312  loss_cls: 0.4100\n'
)
ERROR = (
    '\nRuntimeError: CUDA out of memory. Tried to allocate 340.00 MiB (GPU 0; 15.78 GiB total '
    'capacity; 14.31 GiB already allocated; 88.00 MiB free; 14.52 GiB reserved in total by PyTorch)'
)
LOGS = {
    'healthy lines': PROGRESS,
    'no line breaks': PROGRESS.replace('\n', ' '),
    'NaN in every line': PROGRESS.replace('0.8312', 'nan'),
}


def measure(line: str, megabytes: int) -> str:
    megabyte = (line * (10**6 // len(line) + 1)).encode()
    command = [sys.executable, '-m', 'mmoom', 'explain', '--json', '-']
    start, peak, cpu = time.perf_counter(), 0, 0.0
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for _ in range(megabytes):
            child.stdin.write(megabyte)
            peak, cpu = max(peak, child.memory_info().rss), sum(child.cpu_times()[:2])
        causes = json.loads(child.communicate(ERROR.encode())[0])['causes']
    assert causes[0] == 'batch-too-large', causes
    return f'{time.perf_counter() - start:6.1f} s  {cpu:6.1f} CPU s  {peak / 2**20:4.0f} MiB RSS'


if __name__ == '__main__':
    for megabytes in map(int, sys.argv[1:] or ('10', '1000')):
        for name, line in LOGS.items():
            print(f'{megabytes:5} MB  {name:18} {measure(line, megabytes)}', flush=True)
