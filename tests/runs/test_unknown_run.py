"""What is said of a name that no run has."""

import pytest

from mlrun.errors import InputError
from mlrun.runs.run import find_folder


@pytest.mark.parametrize(
    ("count", "name", "hint"),
    [(2, "zzz", "The runs are: alpha, r0, r1."), (20, "zzz", "`mlrun ls` lists them"), (20, "alpah", "mean 'alpha'")],
)
def test_the_hint_leaves_no_run_out(tmp_path, count, name, hint):
    for each in ("alpha", *(f"r{number}" for number in range(count))):
        (tmp_path / each).mkdir()
        (tmp_path / each / "run.json").write_text("{}")
    with pytest.raises(InputError, match=hint):
        find_folder(name, tmp_path)
