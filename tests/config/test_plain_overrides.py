"""Words and numbers are read without Hydra, and must come out as it would give them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.config import overrides

PIECES = [*"-+.,[]eE_017aé", "true", "False", "null", "NULL", "inf", "NaN", "999", "1e-3", "0.5", "range", "[1,2]"]


def outcome(read, text):
    try:
        return repr(read(text))
    except ValueError as error:
        return str(error)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_a_value_is_what_hydra_makes_of_it(text):
    assert outcome(overrides._read, text) == outcome(overrides._read_with_hydra, text)
