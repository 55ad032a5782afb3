"""Workers that die or hang."""

import multiprocessing
import os
import resource
import signal
import time
from dataclasses import replace

import pytest

from mmoom import TrainingStopped
from tests.support.resumable import FIVE_HOOKS, RESUME, Rows, Setup, events_in
from tests.support.runs import Call

SETUP = Setup(epochs=2, workers=2)


def die(number=signal.SIGSEGV):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)


def once(folder, action):
    def act():
        if not (folder / 'done').exists():
            (folder / 'done').touch()
            action()

    return act


def on_sample(wanted, action):
    return lambda: lambda inputs, index: (index == wanted and action(), inputs)[1]


@pytest.mark.parametrize('by_epoch', [True, False])
@pytest.mark.parametrize('end', [die, lambda: os._exit(3)], ids=['crash', 'exit'])
def test_a_dead_worker_is_replaced_with_the_same_batches(tmp_path, stock, by_epoch, end):
    setup = replace(SETUP, by_epoch=by_epoch)
    result = setup.train(tmp_path, FIVE_HOOKS, {('load', 14): once(tmp_path, end)})
    assert result.outcome == stock(setup)
    event = events_in(tmp_path, 'worker')[0]
    assert (event['action'], event['exact']) == ('replace', True)
    assert event['ended_by'] == ('SIGSEGV' if end is die else 'exit status 3')


def test_workers_that_are_killed_in_a_step_or_between_validations(tmp_path, stock):
    def kill_all():
        for child in multiprocessing.active_children():
            child.kill()
            child.join()

    result = SETUP.train(tmp_path, [RESUME], {('step', 2): kill_all, ('step', 10): kill_all})
    assert result.outcome == stock(SETUP)
    assert {event['phase'] for event in events_in(tmp_path, 'worker')} == {'train', 'val'}


def test_a_sample_that_kills_twice_is_named_once_and_replaced(tmp_path):
    seen = []
    note = Call()
    note.before_train_iter = lambda _, data_batch, **__: seen.append(data_batch['index'])
    setup = replace(SETUP, transform=on_sample(13, die), user_hooks=lambda: [note])
    setup.train(tmp_path, [RESUME])
    [event] = events_in(tmp_path, 'worker/leave_out')
    assert event['sample'] == '13.jpg (sample 13)' and 'in die (' in event['message']
    assert [len(batch) for batch in seen] == [4] * 10
    assert {index for batch in seen[:5] for index in batch} == set(range(20)) - {13}


def test_no_sample_is_left_out_of_a_validation(tmp_path):
    val = SETUP._loader(Rows(8, on_sample(5, die)()), 'DefaultSampler')
    with pytest.raises(TrainingStopped, match=r'second time.*5\.jpg'):
        SETUP.train(tmp_path, [RESUME], val_dataloader=val)
    assert SETUP.train(tmp_path, [RESUME], resume=True).counts['step'] == 5


def test_workers_that_always_die_stop_the_run_with_a_checkpoint(tmp_path):
    def collate(samples):
        die(signal.SIGBUS)

    setup = replace(SETUP, workers=1, loader=lambda _: dict(collate_fn=collate))
    with pytest.raises(TrainingStopped, match=r'(?s)SIGBUS.*--shm-size.*--resume'):
        setup.train(tmp_path, [RESUME])


def test_a_bug_in_a_worker_reaches_the_user(tmp_path):
    with pytest.raises(ZeroDivisionError):
        replace(SETUP, transform=on_sample(13, lambda: 1 / 0)).train(tmp_path, [RESUME])
    assert events_in(tmp_path, 'worker') == []


@pytest.mark.parametrize('place', ['worker', 'step'])
def test_a_hang_is_logged_and_the_run_goes_on(tmp_path, monkeypatch, place):
    for name in ('_LEAST_SECONDS', '_FIRST_TIME_SECONDS'):
        monkeypatch.setattr(f'mmoom.resume.watchdog.{name}', 0.5)

    def wait_until_it_is_logged():
        while not any('wait_until' in event['message'] for event in events_in(tmp_path, 'hang')):
            time.sleep(0.05)

    setup = replace(SETUP, epochs=1, transform=on_sample(13, wait_until_it_is_logged))
    at = {('step', 3): wait_until_it_is_logged}
    result = (
        setup.train(tmp_path, [RESUME])
        if place == 'worker'
        else SETUP.train(tmp_path, [RESUME], at)
    )
    assert result.counts['step'] == (5 if place == 'worker' else 10)
    [message] = [e['message'] for e in events_in(tmp_path, 'hang') if 'wait_until' in e['message']]
    assert (
        ('waiting for the loader' in message)
        == ('is loading 13.jpg' in message)
        == (place == 'worker')
    )
