"""Finds the equations of a neuron by running it.

A module is run for a few steps (`probes`) while its operations are noted (`recording`, `ops`). The
record gives an expression for each step (`unrolling`, `terms`), and those give the one step that
repeats (`rolling`, `steps`). That is written as a built-in neuron if it equals one (`built_in`),
and otherwise as equations (`layers`).
"""
