"""`safeq run`: an unchanged program, whose bitsandbytes models load onto safeq.

`launch` becomes the program, with `startup/` on its PYTHONPATH. In every Python process from there
on, `startup/sitecustomize.py` waits for a library's import, and then calls `hooks`.
"""
