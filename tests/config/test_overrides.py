"""`key=value` arguments."""

import math
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from mlrun.config.overrides import parse_override
from mlrun.config.schema import load_config
from mlrun.errors import InputError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("010", "010"),
        ("12e345", "12e345"),
        ("-inf", -math.inf),
        ("null", None),
        ("[1, a,[True]]", [1, "a", [True]]),
        ("[größe,*.bias,2]", ["größe", "*.bias", 2]),
        ("a (1)#=.csv", "a (1)#=.csv"),
    ],
)
def test_a_value_is_read_as_it_was_meant(text, value):
    assert repr(parse_override(f"a={text}").value) == repr(value)


def test_a_config_without_overrides_loads_neither_hydra_nor_omegaconf():
    program = (
        "import sys; from mlrun.config.schema import load_config\n"
        "load_config('digits_mlp')\n"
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


def test_an_index_reaches_a_list_that_has_only_its_default():
    config = load_config(None, ["model=mlp", "model.hidden.0=32", "optimizer=adam", "optimizer.betas.1=0.95"])[0]
    assert (config.model.hidden, config.optimizer.betas) == ((32,), (0.9, 0.95))
    with pytest.raises(InputError, match="is not in this config"):
        load_config(None, ["model=mlp", "model.hidden.1=32"])
