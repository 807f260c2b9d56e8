"""Outgoing HTTP. The files here are the core, and each folder translates one client for it.

A folder's `__init__` imports its library first. `instrument` hooks a library as it is imported,
which needs the folder's modules, so none of them may be half loaded just then.
"""
