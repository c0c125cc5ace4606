"""`make gpu-check`: all that only a GPU can settle, in the order of its worth."""
