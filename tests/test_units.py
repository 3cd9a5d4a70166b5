import pytest

from hlotool import units


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("96MB", 96_000_000),
        ("96MiB", 96 << 20),
        (" 96 mib ", 96 << 20),
        ("1.5GiB", 3 << 29),
        ("1,024 KiB", 1 << 20),
        ("1e9B", 10**9),
        (".5TB", 5 * 10**11),
        ("0", 0),
    ],
)
def test_sizes(text, size):
    assert units.read_bytes(text) == size


@pytest.mark.parametrize("text", ["", "64", "16G", "3ms", "-1MiB", "1,5GiB", "1e999GiB", "nanB", "MiB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="with its unit"):
        units.read_bytes(text)


def test_times_and_shares():
    assert [
        units.read_seconds(t) for t in ("2s", "3.5 ms", "1e3ns", "4\u00b5s", "4\u03bcs")
    ] == pytest.approx([2, 3.5e-3, 1e-6, 4e-6, 4e-6])
    assert units.read_share("12.5%") == 0.125


def test_printing():
    assert [units.seconds_text(s) for s in (0, 0.99996e-3, -2e-6, 1234.0)] == [
        "0 s",
        "1.00 ms",
        "-2.00 us",
        "1,234 s",
    ]
    assert (units.bytes_text(64 << 20), units.brief_bytes(64 << 20)) == ("64.0 MiB", "64 MiB")
    assert (units.flops_text(1.5e18), units.brief_flops(999)) == ("1.50 EFLOP", "999 FLOP")


@pytest.mark.parametrize("size", [12, 1023 << 10, 3 << 29])
def test_what_is_printed_reads_back(size):
    assert units.read_bytes(units.bytes_text(size)) == size


def test_a_size_never_looks_equal_to_the_limit_that_it_is_over():
    assert units.bytes_apart(15.84 * 2**30, 15.75 * 2**30) == ("15.84 GiB", "15.75 GiB")
    assert units.bytes_apart(32 << 30, 16 << 30, units.brief_bytes) == ("32 GiB", "16 GiB")
    assert units.bytes_apart(1 << 30, 1 << 30) == ("1.00 GiB", "1.00 GiB")
