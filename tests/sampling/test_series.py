import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend.agent.samples import block_span, encode_block
from backend.server.series import CPU, GAP, LIVE_SECONDS, Ring, decode_blocks

cores = st.none() | st.integers(0, 4_096_000).map(lambda milli: milli / 1000)
sizes = st.none() | st.integers(0, 1 << 50)


@given(st.lists(st.lists(st.tuples(cores, sizes), min_size=1, max_size=60), min_size=1, max_size=3))
def test_joined_blocks_keep_values_within_one_percent_and_zero_apart_from_a_gap(minutes):
    data = b"".join(encode_block(60 * index, *zip(*rows, strict=True)) for index, rows in enumerate(minutes))
    for index, (rows, (start, cpu, mem)) in enumerate(zip(minutes, decode_blocks(data), strict=True)):
        assert start == 60 * index
        for row, kept in zip(rows, zip(cpu, mem, strict=True), strict=True):
            assert kept == tuple(GAP if value is None else pytest.approx(value, rel=0.01) for value in row)


@given(st.binary(max_size=12), st.integers(0, 40), st.booleans())
def test_a_damaged_block_is_refused_or_read_but_never_crashes(noise, at, cut):
    block = encode_block(60, [0.5, 3, None, 17] * 9, [1 << 20, 5, 1 << 33, 0] * 9)
    damaged = block[:at] + noise + (b"" if cut else block[at + len(noise) :])
    for read in (block_span, lambda data: list(decode_blocks(data))):
        try:
            read(damaged)
        except ValueError:
            assert damaged != block


@given(
    st.lists(st.integers(-400, 400) | st.just(1), min_size=1, max_size=40),
    st.integers(-500, 50),
    st.integers(0, 500),
)
def test_a_ring_never_shows_a_value_at_another_second(steps, back, length):
    ring, second, expected = Ring(), 100_000, {}
    for step in steps:
        second += step
        ring.put(second, second, 0)
        expected = {at: at for at in (*expected, second) if second - LIVE_SECONDS < at <= second}
    window = range(second + back, second + back + length)
    assert list(ring.read(CPU, window.start, window.stop)) == [expected.get(at, GAP) for at in window]
