"""Runs the `rlj` command for `python -m rlj_om.cli`."""

from rlj_om.cli.main import rlj

rlj(prog_name="rlj")
