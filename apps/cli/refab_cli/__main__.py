"""Lets `python -m refab_cli` run the command. Pilots' scripts and the local cluster start it in this way."""

from refab_cli.main import main

main()
