"""Damage for property tests."""

from hypothesis import strategies as st


@st.composite
def mutations(draw, original):
    """`original` with a few stretches overwritten, cut out or put in."""
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=4))
        removed = draw(st.sampled_from([len(patch)] * 6 + [0, 9, len(data)]))
        data[start : start + removed] = patch
    return bytes(data)
