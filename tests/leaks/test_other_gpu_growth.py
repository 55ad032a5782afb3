import pytest

from mmoom.leaks.other_gpu_growth import OtherGpuGrowth
from tests.leaks.stand_ins import GIB, MIB, ScriptedGauges


def findings_of(last_iteration=100_000, **curves):
    flat = dict(device=GIB, device_peak=3 * GIB, device_reserved=4 * GIB, device_others=GIB)
    curves = {**{name: lambda _, size=size: size for name, size in flat.items()}, **curves}
    gauges = ScriptedGauges(16 * GIB, **curves)
    lookalikes, findings = OtherGpuGrowth(gauges, last_iteration), []
    for gauges.iteration in range(1, 400):
        lookalikes.add(gauges.read())
        if gauges.iteration % 10 == 0:
            findings += lookalikes.review(gauges.iteration)
    return findings


def rising(start):
    return lambda i: start * GIB + 4 * MIB * i


@pytest.mark.parametrize(
    ('curves', 'cause', 'words'),
    [
        (dict(device_peak=rising(3), device_reserved=rising(4)), 'peak', 'getting bigger'),
        (dict(device_reserved=rising(4)), 'fragmentation', 'expandable_segments'),
        (dict(device_others=rising(1)), 'neighbour', 'nvidia-smi'),
        (dict(device_others=lambda i: GIB + 10 * GIB * (i > 50)), 'neighbour', 'has jumped'),
    ],
)
def test_each_is_reported_once_as_what_it_is(curves, cause, words):
    [finding] = findings_of(**curves)
    assert (finding.cause, finding.is_leak) == (cause, False)
    assert words in finding.describe(None)


@pytest.mark.parametrize(
    'curves',
    [
        dict(device=rising(1), device_peak=rising(3), device_reserved=rising(4)),
        dict(device_peak=lambda i: 2 * GIB + (i // 10 * 7 % 11) * 150 * MIB),
        dict(device_others=lambda i: GIB + GIB * (i > 50)),
        dict(device_reserved=rising(4), last_iteration=400),
    ],
    ids=['a real leak', 'multi-scale', 'a small neighbour', 'the run ends first'],
)
def test_it_stays_quiet(curves):
    assert findings_of(**curves) == []
