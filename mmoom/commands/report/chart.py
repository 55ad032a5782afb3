"""Plot loss and memory by iteration. Above them, each kind of event has a row (a "lane")."""

from __future__ import annotations

import io
import math
import warnings
from collections import defaultdict
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from mmoom.commands.report.runs import Run
from mmoom.commands.report.summary import printable

KIND_COLOURS = {
    'non_finite': '#c2255c',
    'divergence': '#0b7285',
    'oom': '#d9730d',
    'leak': '#7048e8',
    **dict.fromkeys(['resume', 'signal', 'process'], '#2b8a3e'),
}
_GREY = '#667085'
_RANK_COLOURS = ('#1c64c8', '#12a07a', '#667085', '#5bb8e8', '#8a5a2b', '#94b512', '#101828')
_MAX_CURVES = 10
_MAX_LANES = 16
# Marks closer than 1/400 of the width can't be told apart, and would only enlarge the page.
_MARK_RESOLUTION = 400
# More vertical guide lines than this would hide the curves.
_MAX_GUIDES = 40
_MAX_LABELS = 6
_MAX_POWERS_OF_TEN = 8
_GAUGE_TITLES = {
    'device': 'GPU tensors between steps',
    'device_peak': 'GPU peak in a step',
    'device_reserved': 'GPU memory reserved',
    'device_others': "GPU memory outside PyTorch's allocator",
    'heap': 'heap memory in use',
    'resident': 'resident memory of the process',
    'shared': 'shared memory',
    'workers': "memory of the loader's workers",
    'host': 'memory in use on the host',
}
_STYLE: dict[Any, Any] = {
    'font.size': 9,
    'text.parse_math': False,  # don't read a name with two dollar signs as a formula
    'text.usetex': False,
    'svg.fonttype': 'path',
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.edgecolor': '#98a2b3',
    'xtick.color': '#475467',
    'ytick.color': '#475467',
}


def curves_of(run: Run) -> tuple[list[str], list[str]]:
    """The names of the main curves and of the others. Empty or all-zero curves are left out."""
    names = [
        name
        for name, points in run.curves[_plotted_phase(run)].items()
        if any(value for line in points.values() for value in line.values())
    ]
    usual = ['device', 'device_peak'] if 'device' in names else ['resident']
    leaking = [leak.gauge for leak in run.leaks.values()]
    main = [name for name in dict.fromkeys(['loss', *leaking, *usual]) if name in names]
    others = [name for name in names if name not in main]
    if set(main) <= {'loss'}:
        main, others = main + others, []
    return main[:_MAX_CURVES], others[:_MAX_CURVES]


def _plotted_phase(run: Run) -> str:
    return 'train' if run.last_iteration else next(iter(run.curves), 'test')


def draw_chart(run: Run, names: list[str]) -> bytes | None:
    """An SVG picture of the events and the named curves, or None if there are neither."""
    phase = _plotted_phase(run)
    curves = {name: run.curves[phase][name] for name in names}
    lanes = _lanes(run, phase)
    heights = [0.25 + 0.2 * len(lanes)] * bool(lanes) + [1.35] * len(curves)
    if not heights:
        return None

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter('ignore', UserWarning)  # about letters that the font lacks
        figure = Figure(figsize=(11, sum(heights) + 0.6), layout='constrained')
        grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        panels = list(grid[:, 0])
        if lanes:
            _draw_lanes(panels[0], lanes)
        for axes, (name, points) in zip(panels[bool(lanes) :], curves.items()):
            _draw_curve(axes, name, points, sorted(run.ranks))
            if name == 'loss':
                _draw_divergence(axes, run)
            _draw_guides(axes, lanes)
        if curves and 1 < len(run.ranks) <= len(_RANK_COLOURS):
            lines = (line for axes in panels for line in axes.get_legend_handles_labels()[0])
            ranks = list({line.get_label(): line for line in lines}.values())
            figure.legend(handles=ranks, loc='outside upper right', ncols=7, frameon=False)
        panels[-1].set_xlabel('iteration' if phase == 'train' else f'{printable(phase[:10])} batch')
        x_axis = panels[-1].xaxis
        x_axis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        x_axis.set_major_formatter(StrMethodFormatter('{x:,.0f}'))
        picture = io.BytesIO()
        figure.savefig(picture, format='svg', metadata={'Date': None})
    return picture.getvalue()


def _lanes(run: Run, phase: str) -> dict[tuple[str, str], list[int]]:
    """Map each (label, colour) to the x positions of its marks."""
    marks: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    gap = max(1, run.last_iteration // _MARK_RESOLUTION)
    for incident in run.incidents:
        if not incident.is_remark:
            position = incident.step.iteration if phase == 'train' else incident.step.batch
            label = incident.label[:40]
            if phase == 'train' != incident.step.phase:
                label += f' ({incident.step.phase[:10]})'
            marks[label, KIND_COLOURS.get(incident.kind, _GREY)][position // gap] = position
    lanes = sorted(marks, key=lambda lane: lane[1])[:_MAX_LANES]
    return {lane: list(marks[lane].values()) for lane in lanes}


def _draw_lanes(axes: Axes, lanes: dict[tuple[str, str], list[int]]) -> None:
    for row, ((_, colour), positions) in enumerate(lanes.items()):
        axes.plot(positions, [row] * len(positions), 'o', color=colour, markersize=5)
    axes.set_yticks(range(len(lanes)), [printable(label) for label, _ in lanes])
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    axes.grid(axis='y', color='#eaecf0')
    axes.tick_params(length=0)
    axes.spines[['left', 'bottom']].set_visible(False)


def _draw_divergence(axes: Axes, run: Run) -> None:
    """A spike sits on the top edge with its loss, since it would flatten the curve."""
    colour, top = KIND_COLOURS['divergence'], axes.get_xaxis_transform()
    spikes = list(run.spikes.items())[:_MAX_GUIDES]
    for iteration, loss in spikes:
        axes.plot(iteration, 0.95, '^', color=colour, transform=top)
        if len(spikes) <= _MAX_LABELS:
            axes.text(iteration, 0.87, f'  {loss:.2g}', color=colour, transform=top)
    for start, end in list(run.rewinds.items())[:_MAX_GUIDES]:
        axes.axvspan(end, start, color=colour, alpha=0.12, linewidth=0)
        if len(run.rewinds) <= _MAX_LABELS:
            axes.text(end, 0.05, f' back to {end:,}', color=colour, transform=top)


def _draw_guides(axes: Axes, lanes: dict[tuple[str, str], list[int]]) -> None:
    for (_, colour), positions in lanes.items():
        for position in positions if len(positions) <= _MAX_GUIDES else ():
            axes.axvline(position, color=colour, linewidth=0.7, alpha=0.35, zorder=0)


def _draw_curve(
    axes: Axes, name: str, points: dict[int, dict[int, float | None]], ranks: list[int]
) -> None:
    values = sorted(v for line in points.values() for v in line.values() if v is not None)
    scale, title = 1, printable(name[:40])
    if name != 'loss':
        scale, unit = (2**30, 'GiB') if values[-1] >= 2**31 else (2**20, 'MiB')
        title = f'{_GAUGE_TITLES.get(name, f"memory: {title}")} ({unit})'
        axes.ticklabel_format(axis='y', useOffset=False)
    elif values[0] > 0 and values[-1] > 50 * values[len(values) // 2]:
        axes.set_yscale('log')  # one spike would flatten the rest
        # Older matplotlib would label only every other power of ten on so low a panel.
        axes.yaxis.set_major_locator(LogLocator(numticks=_MAX_POWERS_OF_TEN))
        # The default labels are formulas, which _STYLE turns off.
        axes.yaxis.set_major_formatter(StrMethodFormatter('{x:g}'))
        axes.yaxis.set_minor_formatter(NullFormatter())
    for rank, line in sorted(points.items()):
        iterations = sorted(line)
        place = ranks.index(rank)
        few = len(ranks) <= len(_RANK_COLOURS)
        axes.plot(
            iterations,
            [math.nan if (value := line[i]) is None else value / scale for i in iterations],
            color=_RANK_COLOURS[place] if few else colormaps['viridis'](place / len(ranks)),
            label=f'rank {rank}',
            linewidth=1.2,
            marker='.' if len(iterations) < 30 else '',
        )
    axes.set_title(title, loc='left', fontsize=10, fontweight='bold', pad=3)
    axes.grid(axis='y', color='#eaecf0')
