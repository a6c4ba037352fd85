"""Tensorwell and its peers, side by side: `make bench`.

`runner` commands the processes in `worker`, each of which runs one module of `contenders` in that
peer's environment, and `report` turns the results into tables and charts. Only `runner`, `report`
and Tensorwell's own contender may import Tensorwell.
"""
