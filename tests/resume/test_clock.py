from types import SimpleNamespace

import pytest

from mmoom.resume.clock import Clock


@pytest.mark.parametrize(('size', 'seconds'), [(10**4, 0.02), (10**9, 1.0), (10**9, 40.0)])
def test_saves_take_a_hundredth_of_the_time_at_most(monkeypatch, size, seconds):
    now = SimpleNamespace(time=0.0)
    monkeypatch.setattr('mmoom.resume.clock.time', SimpleNamespace(monotonic=lambda: now.time))
    clock, saves = Clock(size, None), 0
    while now.time < 86400:
        now.time += 1
        if clock.is_due():
            now.time, saves = now.time + seconds, saves + 1
            clock.note_save(seconds)
    # The first save comes before its time is known.
    assert saves >= 20 and (saves - 1) * seconds <= now.time / 100
