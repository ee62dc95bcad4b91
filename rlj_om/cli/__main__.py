from rlj_om.cli.main import rlj

rlj(prog_name="rlj")
