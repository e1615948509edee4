"""The report of `gradcheck` and `verify`."""

from collections import Counter
from typing import TYPE_CHECKING

import typer
from rich.table import Table

from mlrun.cli.terminal import labelled, plain, print_json, results

if TYPE_CHECKING:
    from mlrun.verify import Report

_COLOURS = {"passed": "green", "failed": "red", "skipped": "dim"}
_FIGURES = {"error": ".0e", "kinks": ""}


def finish_checks(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json(report.to_dict())
    else:
        _print(report)
    if not report.passed:
        raise typer.Exit(1)


def _print(report: "Report") -> None:
    figures = [name for name in _FIGURES if any(name in check.facts for check in report.checks)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("check", "status", *figures):
        table.add_column(heading, overflow="fold", justify="right" if heading in figures else "left")
    for check in report.checks:
        shown = [format(check.facts[name], _FIGURES[name]) if name in check.facts else "" for name in figures]
        table.add_row(plain(check.name), plain(check.status, _COLOURS.get(check.status, "yellow")), *shown)
    results.print(table)
    # Below the table and unbroken, so that a file and line can be clicked or copied.
    lines = [labelled(f"{each.name}: ", each.detail) for each in report.checks if each.detail]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in report.checks).items())
    for line in ("", *lines, *map(plain, report.notes), plain(f"{counts}.", "green" if report.passed else "red")):
        results.print(line, soft_wrap=True)
