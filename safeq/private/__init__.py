"""The private names of other libraries that safeq uses: one module for each library.

pyproject.toml bounds the libraries' versions, and tests/private/test_names.py finds each name in
the oldest and the newest. Other code spells out only the names in a module's `IN_PLACE`: those that
a subclass overrides, or that a layer reads on every call.
"""
