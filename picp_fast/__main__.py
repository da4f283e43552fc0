"""`python -m picp_fast`, and `torchrun -m picp_fast`, are the `picp` command."""

from picp_fast_cli import app

app(prog_name="picp")
