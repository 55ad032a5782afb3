import multiprocessing
import os
import signal
import threading
import time

import pytest

from tests.support.resumable import RESUME, Kill, Setup, events_in
from tests.support.runs import Call

SETUP = Setup(epochs=2)


@pytest.fixture
def handle():
    before = {}
    yield lambda number, how: before.setdefault(number, signal.signal(number, how))
    for number, how in before.items():
        signal.signal(number, how)


@pytest.mark.parametrize('name', ['SIGTERM', 'SIGHUP', 'SIGUSR1', 'SIGINT'])
def test_a_signal_saves_and_ends_the_run(tmp_path, handle, name):
    number = getattr(signal, name)
    handle(number, usual := signal.default_int_handler if name == 'SIGINT' else signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt if name == 'SIGINT' else SystemExit) as ending:
        SETUP.train(tmp_path, [RESUME], {('step', 3): Kill(number)})
    assert getattr(ending.value, 'code', 130) == 128 + number
    [event] = events_in(tmp_path, 'signal')
    assert (event['iter'], event['saved']) == (3, True) and name in event['message']
    assert event['checkpoint'] == (tmp_path / 'last_checkpoint').read_text()
    assert signal.getsignal(number) == usual
    assert not [one for one in threading.enumerate() if one.name.startswith('mmoom')]


def test_the_users_handler_runs_after_the_save(tmp_path, handle):
    calls = []

    def own(number, frame):
        calls.append((number, (tmp_path / 'mmoom_resume.pth').exists()))
        raise SystemExit(0)

    handle(signal.SIGUSR1, own)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        SETUP.train(tmp_path, [RESUME], {('step', 3): Kill(signal.SIGUSR1)})
    assert calls == [(signal.SIGUSR1, True)]


def test_under_nohup_a_closed_terminal_ends_nothing(tmp_path, handle):
    handle(signal.SIGHUP, signal.SIG_IGN)
    assert SETUP.train(tmp_path, [RESUME], {('step', 3): Kill(signal.SIGHUP)}).counts['step'] == 10


def test_a_signal_after_the_last_step_is_not_lost(tmp_path, handle):
    calls = []
    handle(signal.SIGTERM, lambda number, frame: calls.append(number))
    Setup(epochs=1, user_hooks=lambda: [Call(after_train=lambda _: Kill()())]).train(
        tmp_path, [RESUME]
    )
    assert calls == [signal.SIGTERM]


def test_a_child_that_gets_sigterm_dies_and_the_run_goes_on(tmp_path):
    statuses = []

    def use_a_process():
        """A metric's pool ends its processes so, even those that have only just been forked."""
        for delay in (0, 0, 0, 0.2):
            child = multiprocessing.get_context('fork').Process(target=time.sleep, args=[5])
            child.start()
            time.sleep(delay)
            child.terminate()
            child.join()
            statuses.append(child.exitcode)

    assert SETUP.train(tmp_path, [RESUME], {('validation', 1): use_a_process}).counts['step'] == 10
    assert statuses == [-signal.SIGTERM] * 4


def test_a_run_in_another_thread_trains_without_signals(tmp_path, stock):
    results = []
    thread = threading.Thread(target=lambda: results.append(SETUP.train(tmp_path, [RESUME])))
    thread.start()
    thread.join()
    assert results[0].outcome == stock(SETUP)


def stall(inputs, index):
    if multiprocessing.parent_process() and index == 12:
        time.sleep(0.5)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
    return inputs


def test_a_run_that_waits_for_a_stuck_worker_still_saves(tmp_path, stock):
    in_order = dict(sampler=dict(type='DefaultSampler', shuffle=False))
    settings = dict(epochs=1, workers=1, loader=lambda _: in_order)
    with pytest.raises(SystemExit):
        Setup(**settings, transform=lambda: stall).train(tmp_path, [RESUME])
    [event] = events_in(tmp_path, 'signal')
    assert event['saved']
    assert Setup(**settings).train(tmp_path, [RESUME], resume=True).outcome == stock(
        Setup(**settings)
    )


def get_stuck():
    """No handler runs here, as in a collective."""
    threading.Timer(0.1, os.killpg, [0, signal.SIGTERM]).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Event().wait()


def test_a_stuck_process_ends_at_the_deadline(tmp_path, launch):
    ended = launch(SETUP, tmp_path, [dict(RESUME, deadline=0.5)], at={0: {('step', 7): get_stuck}})
    assert ended.statuses == [128 + signal.SIGTERM]
    [event] = events_in(tmp_path, 'signal')
    assert 'get_stuck' in event['message'] and 'epoch_1.pth' in event['message']
    assert SETUP.train(tmp_path, [RESUME], resume=True).counts['step'] == 5
    assert events_in(tmp_path, 'process') == []


def test_a_save_that_is_stuck_ends_at_the_deadline_too(tmp_path, launch):
    at = {0: {('step', 3): Kill(), ('save', 1): get_stuck}}
    assert launch(SETUP, tmp_path, [dict(RESUME, deadline=0.5)], at=at).statuses == [143]


def test_a_handler_that_is_set_during_training_runs_and_the_run_is_saved(tmp_path, handle):
    calls = []
    handle(signal.SIGUSR1, signal.SIG_DFL)

    def set_and_send():
        signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.5)

    with pytest.raises(SystemExit):
        SETUP.train(tmp_path, [RESUME], {('step', 3): set_and_send})
    assert calls == [signal.SIGUSR1] and events_in(tmp_path, 'signal')[0]['saved']


def press_twice():
    for _ in range(2):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.5)
    time.sleep(600)


def test_a_second_ctrl_c_ends_the_run_at_once(tmp_path, launch):
    hook = dict(RESUME, deadline=600)
    ended = launch(SETUP, tmp_path, [hook], at={0: {('step', 3): press_twice}})
    assert ended.statuses == [128 + signal.SIGINT]
    assert not (tmp_path / 'last_checkpoint').exists()
