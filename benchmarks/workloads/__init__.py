"""Each module has one workload, written for each library. A builder takes a size factor and returns a step.

A step gives a number or an array, which must agree among the libraries before anything is timed.
"""
