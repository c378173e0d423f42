"""Loops, branches, subgraphs and custom derivatives."""
