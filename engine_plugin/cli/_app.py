"""The commands and their options."""

import typer

app = typer.Typer()
