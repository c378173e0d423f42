"""What `pag-ipu run` serves under the names of the Poplar SDK's packages. The library itself uses none of it.

It puts `always/` on `PYTHONPATH`, and on the emulator `emulated/` too, so a program and its child processes import the
modules there. Each of those replaces itself in `sys.modules`, and costs nothing until it is imported.
"""
