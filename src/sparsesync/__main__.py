"""The entry point. It sits above every layer, so it is where `bench` joins the command line."""

from sparsesync.bench.commands import app as bench
from sparsesync.bindings.cli import app, main

app.add_typer(bench, name="bench")

__all__ = ["main"]

if __name__ == "__main__":
    main()
