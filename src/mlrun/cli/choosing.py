"""The options by which `ls`, `compare` and `report` choose runs."""

from typing import Annotated

import typer

from mlrun.cli.completion import run_names

Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="RUN", help="Runs or sweeps. By default, all.", autocompletion=run_names),
]
Status = Annotated[
    list[str] | None, typer.Option("--status", metavar="STATUS", help="Only these, such as `failed,lost`.")
]
Tag = Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with this tag.")]
Where = Annotated[
    list[str] | None, typer.Option("--where", metavar="KEY=VALUE", help="Such as `model=mlp` or `'val/loss<0.1'`.")
]
Sort = Annotated[
    str | None, typer.Option("--sort", metavar="KEY", help="A key or metric; `-KEY` puts the largest first.")
]
