import pytest

from mlrun.outputs.writing import score_text


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.123456, "0.1235"), (9999.4, "9999"), (9999.6, "10,000"), (-25530.2, "-25,530"), (1.23456e7, "1.235e+07")],
)
def test_a_score_has_four_figures_or_its_whole_number(value, text):
    assert score_text(value) == text


def test_a_file_in_the_place_of_the_run_is_explained(cli, project):
    (project / "new.csv").touch()
    assert "Name the run before it" in cli("predict", "new.csv", status=2).stderr
