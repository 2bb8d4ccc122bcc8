"""`python -m saga` is the `saga` command."""

from ._cli import app

if __name__ == "__main__":
    app(prog_name="saga")
