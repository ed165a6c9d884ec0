"""`sparsesync bench`: the options of each benchmark."""

import typer

app = typer.Typer(no_args_is_help=True, help="Measure the codec, a whole sync, or the fabric.")
