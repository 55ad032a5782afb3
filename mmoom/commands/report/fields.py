"""Check a whole event before the report uses any of it, so that a bad one leaves no trace."""

from __future__ import annotations

from typing import Any

_LARGEST_COUNT = 10**12
# Far outside what a run measures, and far enough inside a float's range for an axis to be drawn.
_SMALLEST_FIGURE, _LARGEST_FIGURE = 1e-100, 1e100
_REQUIRED = ('kind', 'action', 'phase', 'iter', 'rank')


def _text(value: Any) -> str:
    if isinstance(value, (list, dict)):
        raise TypeError
    return str(value)


def _count(value: Any) -> int:
    count = int(value)  # NumPy's numbers are written as text
    if not 0 <= count <= _LARGEST_COUNT:
        raise ValueError
    return count


def _figure(value: Any) -> float | None:
    """None for NaN and infinity, as in the file, and for a figure that is as good as infinite."""
    value = float(value) if isinstance(value, str) else value
    if value is None or not abs(value) <= _LARGEST_FIGURE:
        return None
    return float(value) if abs(value) >= _SMALLEST_FIGURE else 0.0


def _flag(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def _box(corners: Any) -> list[float | None]:
    left, top, right, bottom = _shaped(corners, [_figure])
    return [left, top, right, bottom]


def _blocks(chunks: Any) -> tuple[tuple[str, int], ...]:
    return tuple((name, _count(count)) for name, count in chunks.items())


def _counts(steps: Any) -> dict[str, int]:
    return {code: _count(count) for code, count in steps.items()}


# A shape is a function that converts a value, a list of one shape, or a dict of shapes.
_SAMPLE = dict(
    file=_text,
    flaws=[_text],
    boxes=[_box],
    bad_boxes=[_count],
    size=[_count],
    instances=_count,
    mixed=_flag,
    is_named=_flag,
)
_COMMON: dict[str, Any] = dict(
    kind=_text,
    action=_text,
    phase=_text,
    iter=_count,
    rank=_count,
    time=_figure,
    message=_text,
    cause=_text,
    exact=_flag,
)
_BY_KIND: dict[str, dict[str, Any]] = dict(
    data=dict(samples=[_SAMPLE]),
    non_finite=dict(samples=[_SAMPLE]),
    divergence=dict(
        samples=[_SAMPLE],
        where=_text,
        value=_figure,
        since=_count,
        to=_count,
        lr_scale=_figure,
        halvings=_count,
    ),
    oom=dict(samples=[_SAMPLE], plan=dict(recompute=_blocks, parts=_count, on_device=_figure)),
    loss=dict(steps=_counts),
    resume=dict(continues=_text),
    signal=dict(signal=_text, saved=_flag),
    worker=dict(sample=_text),
    run=dict(
        steps=_counts,
        config=_flag,
        how=_text,
        error=_text,
        seen=_flag,
        unwritten=_count,
        process=dict(host=_text, namespace=_count, pid=_count, born=float),
    ),
    time=dict(seconds=dict(total=_figure, lost=_figure, slowdown=_figure)),
    leak=dict(gauge=_text, holder=_text, rate=_figure, runs_out_at=_count, ranks=[_count]),
)


def checked_fields(event: dict[str, Any]) -> dict[str, Any]:
    """The fields that the report uses, less those that are null. Raises ValueError for a bad one.

    The figures of a curve's point are gathered under `points`.
    """
    for name in _REQUIRED:
        if event.get(name) is None:
            raise ValueError(f'`{name}` is missing')
    fields = _checked(event, _COMMON)
    fields.update(_checked(event, _BY_KIND.get(fields['kind'], {})))
    names = ['loss'] if fields['kind'] == 'loss' else []
    if fields['kind'] == 'memory':  # a later mmoom may add fields that are no gauges
        others = (name for name in event if name not in _COMMON and name != 'version')
        names = [name for name in others if isinstance(event[name], (int, float, type(None)))]
    points = _checked(event, dict.fromkeys(names, _figure))
    return dict(fields, points={name: points.get(name) for name in names if name in event})


def _checked(event: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, shape in shapes.items():
        try:
            fields.update(_shaped(event, {name: shape}))
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f'`{name}` has a wrong type or an impossible value') from error
    return fields


def _shaped(value: Any, shape: Any) -> Any:
    if callable(shape):
        return shape(value)
    if not isinstance(value, type(shape)):
        raise TypeError
    if isinstance(shape, list):
        return [_shaped(item, shape[0]) for item in value]
    return {key: _shaped(value[key], shape[key]) for key in shape if value.get(key) is not None}
