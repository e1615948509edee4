"""Bytes as text."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data.tables import as_csv, load, write
from mlrun.data.decoding import TextFile

pytestmark = pytest.mark.usefixtures("project")

TEXT = st.text(st.sampled_from("abé£€°★,\n") | st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(TEXT, st.integers(1, 40), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.integers(4, 2000))
def test_any_unicode_is_read_back_wherever_blocks_end(text, repeats, encoding, size):
    text = "x" + text * repeats
    assert b"".join(TextFile(write(text.encode(encoding)), size=size).blocks()).decode() == text


def test_an_accent_far_into_a_file_settles_its_encoding():
    text = "plain,1\n" * 500 + "Zürich,2\n"
    for encoding in ("utf-8", "cp1252"):
        assert b"".join(TextFile(write(text.encode(encoding)), size=64).blocks()).decode() == text


def test_a_table_that_is_not_unicode_shows_how_it_was_read(caplog):
    rows = [[row, "Zürich" if row == 3 else "Bern", "ab"[row % 2]] for row in range(9)]
    load(as_csv(rows, ["x", "town", "y"]).encode("mac_roman"), "y")
    assert "it has 'ZŸrich'. If that is garbled, set data.encoding" in caplog.text


@pytest.mark.parametrize("lines_before", [0, 512])
def test_any_text_that_is_not_unicode_shows_how_it_was_read(lines_before, caplog):
    path = write(("plain words\n" * lines_before + "A symphony by Dvořák was played at the end.\n").encode("cp1250"))
    list(TextFile(path, size=64).blocks())
    assert caplog.text.count("it has 'Dvoøák'. If that is garbled, set data.encoding") == 1
    caplog.clear()
    assert "Dvořák" in b"".join(TextFile(path, "cp1250").blocks()).decode()
    assert not caplog.text
