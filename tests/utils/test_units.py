import pytest

from mmoom.utils.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    'text', ['6GiB', ' 6 gib\r\n', '6G', '6Gi', '6144MiB', '6.0\u00a0GiB', '\uff16GiB']
)
def test_an_amount_reads_the_same_however_it_is_typed(text):
    assert parse_bytes(text) == 6 * 2**30


def test_decimal_units_are_decimal():
    assert parse_bytes('1.5GB') == 1_500_000_000


@pytest.mark.parametrize('text', ['', '6', '1,5GB', '-1GiB', '50%', '6 GiB free'])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match='6GiB'):
        parse_bytes(text)


def test_amounts_are_written_in_the_nearest_unit():
    assert list(map(format_bytes, (12, 1536, 3 * 2**30))) == ['12 bytes', '1.5 KiB', '3.00 GiB']
