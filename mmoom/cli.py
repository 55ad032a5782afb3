"""The `mmoom` command. A subcommand is one function that declares it, and one that runs it."""

from __future__ import annotations

import functools
import io
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Sequence, TextIO

from mmoom.commands.failure import describe_error
from mmoom.diagnose.scan import explain_stream
from mmoom.utils.mmengine_version import lack_of_mmengine
from mmoom.version import __version__

# As shells report them: 128 plus the number of SIGINT or SIGPIPE.
_INTERRUPTED, _READER_LEFT = 130, 141


def _declare_explain(parser: ArgumentParser) -> None:
    parser.add_argument('file', metavar='FILE', help='an error or a whole log; - reads stdin')
    parser.add_argument('--json', action='store_true', help='print the answer as JSON')


def _explain(args: Namespace) -> str:
    if args.file.endswith(('.gz', '.zip', '.xz', '.bz2', '.zst')):
        raise ValueError(
            f'{args.file} is compressed. Unpack it, as in `zcat FILE | mmoom explain -`'
        )
    if args.file == '-' and sys.stdin is None:
        raise OSError('stdin is closed. Give a file name.')
    if args.file == '-' and sys.stdin.isatty():
        print('Paste the error, then press Ctrl-D (Ctrl-Z on Windows).', file=sys.stderr)
    with sys.stdin.buffer if args.file == '-' else open(args.file, 'rb') as binary:
        diagnosis = explain_stream(io.TextIOWrapper(binary, encoding='utf-8', errors='replace'))
    return json.dumps(diagnosis.as_json(), indent=2) if args.json else diagnosis.as_text()


def _declare_report(parser: ArgumentParser) -> None:
    parser.add_argument('work_dir', metavar='WORK_DIR', type=Path, help="or one run's folder")
    parser.add_argument(
        '--output', metavar='FILE', type=Path, help='default: WORK_DIR/mmoom_report.html'
    )


def _report(args: Namespace) -> str:
    from mmoom.commands.report.write import write_report  # matplotlib is slow to import

    return write_report(args.work_dir, args.output)


def _declare_cfg_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        metavar='KEY=VALUE',
        nargs='+',
        action='extend',
        default=[],
        help='changes to the config, as for train.py',
    )


def _declare_fit(parser: ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help='the config that you train with')
    _declare_cfg_options(parser)
    parser.add_argument(
        '--memory-limit',
        metavar='SIZE',
        help="such as 6GiB; default: AutoBatchHook's memory_limit, or else the free memory",
    )
    parser.add_argument(
        '--gpus', metavar='N', type=int, default=1, help='how many you will train on; default: 1'
    )


def _fit(args: Namespace) -> str:
    from mmoom.commands.fit.command import fit

    return fit(args.config, args.cfg_options, args.memory_limit, args.gpus)


def _declare_check(parser: ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help='the config that you train with')
    _declare_cfg_options(parser)
    parser.add_argument('--json', action='store_true', help='print the findings as JSON')
    parser.add_argument('--output', metavar='FILE', type=Path, help='default: mmoom_check.html')
    parser.add_argument(
        '--exclude-list', metavar='FILE', help='add the faulty files to this list, for NaNSkipHook'
    )


def _check(args: Namespace) -> tuple[str, int]:
    from mmoom.commands.check.command import check

    return check(args.config, args.cfg_options, args.json, args.output, args.exclude_list)


def _declare_replay(parser: ArgumentParser) -> None:
    parser.add_argument('file', metavar='FILE', type=Path, help='a .step file that the log names')
    parser.add_argument('--config', metavar='CONFIG', help='builds the model; it is required')
    _declare_cfg_options(parser)
    parser.add_argument('--debug', action='store_true', help='open a debugger at the fault')


def _replay(args: Namespace) -> None:
    from mmoom.commands.replay.command import replay

    say = functools.partial(_print, stream=sys.stdout)
    replay(args.file, args.config, args.cfg_options, args.debug, say)


# name: (what it does, declares its arguments, runs it and returns its text, and maybe a status)
_COMMANDS = {
    'check': ("find bad samples in a config's datasets", _declare_check, _check),
    'explain': ('say what caused an error, and what to do', _declare_explain, _explain),
    'fit': ('measure the largest batch that fits in memory', _declare_fit, _fit),
    'replay': ('run a saved step again, and find its fault', _declare_replay, _replay),
    'report': ("summarize a run's events, and write an HTML page", _declare_report, _report),
}
_BUILD_A_RUNNER = ('check', 'fit', 'replay')


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 for bad data, 2 for any failure, or that of a signal."""
    parser = ArgumentParser('mmoom', description='Explain failures, size batches and show runs.')
    parser.add_argument('--version', action='version', version=f'mmoom {__version__}')
    commands = parser.add_subparsers(dest='command', required=True)
    for name, (purpose, declare, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        declare(command)
        command.set_defaults(run=run)
    args = parser.parse_args(argv)
    try:
        if args.command in _BUILD_A_RUNNER and (lack := lack_of_mmengine()):
            raise ValueError(f'this command {lack}')
        answer = args.run(args)
        text, status = answer if isinstance(answer, tuple) else (answer, 0)
        if text is not None:
            _print(text, sys.stdout)
        return status
    except BrokenPipeError:  # as with `| head`, which is no failure to complain of
        return _READER_LEFT
    except KeyboardInterrupt:
        status, complaint = _INTERRUPTED, 'interrupted.'
    except (OSError, ValueError) as error:
        status, complaint = 2, str(error)
    except Exception as error:
        status, complaint = 2, f'failed with {describe_error(error)}'
    with suppress(OSError):
        _print(f'mmoom {args.command}: {complaint}', sys.stderr)
    return status


def _print(text: str, stream: TextIO | None) -> None:
    if stream is None:
        raise OSError('the output is closed.')
    if isinstance(stream, io.TextIOWrapper):  # a file name may have letters that its encoding lacks
        stream.reconfigure(errors='backslashreplace')
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python flushes the stream again at exit, and would print that error too.
        with open(os.devnull, 'wb') as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
