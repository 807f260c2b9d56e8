"""Who a result is made for, so that `last_good` gives it to nobody else.

A framework is reached only through `sys.modules`, and only where the program already uses it.
"""
