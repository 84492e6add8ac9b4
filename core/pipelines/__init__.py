"""One file for each job. Nodes, commands and the Python API all call its `run_` function."""
