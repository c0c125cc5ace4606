"""A stand-in contender for the workers' tests."""

import os
import time


class Unreliable:
    def __init__(self, contender, device):
        pass

    def backend(self):
        return os.environ["SAFEQ_BACKEND"]

    def fail(self):
        raise KeyError("a planted fault")

    def die(self):
        os._exit(7)

    def hang(self):
        time.sleep(600)
