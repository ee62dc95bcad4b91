"""Measurements. `make bench` runs the comparison; `make bench ARGS=--help` lists the rest."""
