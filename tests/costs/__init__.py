"""`make costs`: launches, waits and memory of models at full size, on a virtual H100."""
