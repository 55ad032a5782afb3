from unittest import mock

import pytest

from mmoom.leaks import detector as module
from mmoom.leaks.detector import Detector
from mmoom.leaks.object_sizes import ObjectSizes
from mmoom.memory.garbage import Garbage
from tests.leaks.stand_ins import GIB, MIB, ScriptedGauges


@pytest.fixture(autouse=True)
def searches(monkeypatch):
    """Scripted growth has no holder, so the real search would only take time."""
    search = mock.Mock(return_value=ObjectSizes({}))
    monkeypatch.setattr(module, 'measure_object_sizes', search)
    monkeypatch.setattr(module, 'collect_garbage', lambda: Garbage(0, None))
    monkeypatch.setattr(module, 'gc', mock.Mock())
    return search


def findings_of(gauges, length, each=lambda _: None, ranks=1):
    detector, findings = Detector(gauges, dict, ranks=ranks), []
    for i in range(1, length + 1):
        gauges.iteration = i
        each(i)
        detector.add(gauges.read())
        if i % 10 == 0:
            findings += [(i, finding) for finding in detector.review(i)]
    return findings


def test_a_leak_on_the_device_is_reported_once_with_its_end():
    [(iteration, finding)] = findings_of(ScriptedGauges(8 * GIB, device=lambda i: i * MIB), 3000)
    assert iteration == 90
    assert finding.describe(None).startswith(
        'Memory use grows by 1.0 MiB an iteration on cuda:0; memory runs out near iteration 8,192'
    )


def test_it_is_reported_again_when_it_gets_worse():
    gauges = ScriptedGauges(device=lambda i: (i + 4 * max(0, i - 500)) * MIB)
    assert [finding.rate for _, finding in findings_of(gauges, 3000)] == [MIB, 5 * MIB]


def test_two_gauges_of_the_same_memory_make_one_report():
    gauges = ScriptedGauges(heap=lambda i: i * MIB, resident=lambda i: i * MIB)
    [(iteration, finding)] = findings_of(gauges, 3000)
    assert (finding.gauge, finding.cause) == ('heap', 'unknown')
    assert iteration < 700


def test_a_native_cache_that_fills_is_no_alarm():
    assert findings_of(ScriptedGauges(heap=lambda i: min(i, 400) * MIB), 3000) == []


def test_a_leak_that_leaves_no_time_to_confirm_is_reported_early():
    [(iteration, finding)] = findings_of(ScriptedGauges(8 * GIB, heap=lambda i: i * GIB / 10), 79)
    assert (iteration, finding.runs_out_at) == (60, pytest.approx(80, abs=1))


@pytest.mark.parametrize(('ranks', 'end'), [(64, 1024), (1, 7562)])
def test_the_forecast_counts_other_ranks_on_the_machine_but_not_strangers(ranks, end):
    gauges = ScriptedGauges(8 * GIB, workers=lambda i: i * MIB, host=lambda i: 8 * i * MIB)
    [(_, finding)] = findings_of(gauges, 100, ranks=ranks)
    assert (finding.rate, finding.runs_out_at) == (MIB, end)


def test_workers_that_are_replaced_each_epoch_start_afresh():
    gauges = ScriptedGauges(workers=lambda i: i * MIB)
    assert findings_of(gauges, 500, lambda i: setattr(gauges.workers, 'pids', {i // 50})) == []


def test_nothing_is_searched_without_growth(searches):
    findings_of(ScriptedGauges(heap=lambda i: GIB + i % 13 * MIB + 200 * i), 5000)
    assert searches.call_count == 0


def test_fruitless_searches_become_rare(searches):
    assert findings_of(ScriptedGauges(heap=lambda i: i % 300 * MIB), 20_000) == []
    assert 0 < searches.call_count < 40


@pytest.mark.parametrize('on_gpu', [False, True])
def test_on_a_gpu_host_growth_with_no_holder_points_at_cudnns_plans(on_gpu):
    device = dict(device=lambda i: GIB) if on_gpu else {}
    [(_, finding)] = findings_of(ScriptedGauges(heap=lambda i: i * MIB, **device), 1000)
    assert ('cuDNN' in finding.describe(None)) == on_gpu
