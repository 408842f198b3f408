from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax.table.frames import numerals


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([".,", ",.", ", ", ".'"])
)
def test_numbers_with_thousands_separators_round_trip(cents, separators):
    expected = [amount / 100 for amount in cents]
    translation = str.maketrans(".,", separators)
    texts = [f"{value:,.2f}".translate(translation) for value in expected]
    (number_format,) = numerals.detect_number_formats(texts)
    assert [number_format.parse_number(text) for text in texts] == expected
    assert [
        number_format.parse_number(number_format.format_number(value)) for value in expected
    ] == expected
