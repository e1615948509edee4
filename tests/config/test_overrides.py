"""`key=value` arguments: the short cut for plain values reads what Hydra's parser would."""

import math
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.config.overrides import parse_override
from mlrun.errors import InputError

PIECES = [*"0017_..eE+-/:*@%?|ab", "inf", "NaN", "null", "True", "false", "1e-3", "10"]
PLAIN = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)
LISTS = st.builds(
    lambda items, comma: f"[{comma.join(items)}]", st.lists(PLAIN, max_size=3), st.sampled_from([",", ", "])
)
VALUES = PLAIN | LISTS | st.lists(PLAIN | LISTS, min_size=2, max_size=3).map(",".join)


@pytest.mark.parametrize("examples", [300, pytest.param(30_000, marks=pytest.mark.long)])
def test_plain_values_are_read_as_hydra_reads_them(examples):
    @settings(max_examples=examples)
    @given(VALUES)
    def compare(text):
        ours, theirs = parse_override(f"a={text}"), OverridesParser.create().parse_override(f"a={text}")
        assert ours.origin.several == theirs.is_sweep_override()
        if not ours.origin.several:
            pairs = zip(*(each if text[0] == "[" else [each] for each in (ours.value, theirs.value())), strict=True)
            for one, other in pairs:
                overflowed = isinstance(one, str) and other in (math.inf, -math.inf) and "inf" not in one
                assert overflowed or repr(one) == repr(other)

    compare()


def test_plain_overrides_load_neither_hydra_nor_omegaconf():
    program = (
        "import sys; from mlrun.config.schema import compose, load_config\n"
        "load_config('digits_mlp', ['model.hidden=[8,8]', 'model.batch_norm=true', 'runs_dir=/a-b', 'optimizer=sgd'])\n"
        "compose('digits_mlp', ['optimizer.lr=1e-3,1e-2', 'seed=0,1', 'model.hidden=[8],[8,8]'])\n"
        "print({'hydra', 'omegaconf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("text", ["[1,2,]", "[1,2", "[,]", "[1,,2]", "[[1],]", "[1]]", "{a:1", "{a:1,}", "[é,]"])
def test_a_list_or_section_that_hydra_refuses_is_refused(text):
    with pytest.raises(HydraException):
        OverridesParser.create().parse_override(f"a={text}")
    with pytest.raises(InputError, match="Correct it, or put it in quotes"):
        parse_override(f"a={text}")
    assert parse_override(f"a='{text}'").value == text
