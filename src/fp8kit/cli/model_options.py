"""Options of the commands that read a model's files."""

from typing import Annotated

import typer

PickleFlag = Annotated[
    bool, typer.Option("--allow-pickle", help="Read pytorch_model.bin if there is no other.")
]
RemoteCodeFlag = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
]
