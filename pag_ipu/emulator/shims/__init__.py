"""`pag-ipu run` puts this folder on `PYTHONPATH`, so a program and its child processes import these modules.

Each one replaces itself in `sys.modules`, and costs nothing until it is imported.
"""
