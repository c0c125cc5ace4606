"""Replaying blocks in training, and generate()'s decoding step, as CUDA graphs.

Nothing here changes a model: `safeq.blocks` hands its calls to `training` and `decode`.
"""
