"""The runtimes: one sub-package for each, and `python`. `catalog` lists them, and is where a new one is entered.

A runtime's sub-package imports that runtime, so only an instance process or a tool loads it. The modules beside the
sub-packages import no runtime, and the worker uses several of them. Plug-ins import only `api`.
"""
