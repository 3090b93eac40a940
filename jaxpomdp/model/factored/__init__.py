"""Models over named variables.

`space` numbers the joint values, `steps` multiplies per-variable distributions, and `flatten`
writes the tables. `functions` feeds them from Python, as the POMDPX reader does from a file.
`variables` is the way back, from flat states to names.
"""
