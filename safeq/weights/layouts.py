"""cuBLASLt's tiled int8 layouts, which bitsandbytes used up to 0.44."""

import torch

from safeq.weights.format import Layout

LAYOUTS: tuple[Layout, ...] = ("row", "col32", "col_turing", "col_ampere")  # by weight_format
ROW_MULTIPLE: dict[Layout, int] = {"col32": 1, "col_turing": 8, "col_ampere": 32}


def padded_shape(layout: Layout, rows: int, columns: int) -> tuple[int, int]:
    """The nominal shape of the zero-padded buffer."""
    if layout == "row":
        return rows, columns
    multiple = ROW_MULTIPLE[layout]
    return -(-rows // multiple) * multiple, -(-columns // 32) * 32


def untile(buffer: torch.Tensor, layout: Layout, rows: int, columns: int) -> torch.Tensor:
    """The contiguous row-major [rows, columns] matrix that `buffer` holds."""
    if layout == "row":
        return buffer.view(rows, columns)
    height, width = padded_shape(layout, rows, columns)
    # Each layout is a stack of 32-column panels that permutes the digits of (row, column).
    if layout == "col32":
        matrix = buffer.view(width // 32, height, 32).permute(1, 0, 2)
    elif layout == "col_turing":
        matrix = buffer.view(width // 32, height // 8, 2, 8, 4, 4).permute(1, 4, 2, 0, 3, 5)
    else:
        matrix = buffer.view(width // 32, height // 32, 4, 4, 2, 32).permute(1, 3, 2, 4, 0, 5)
    return matrix.reshape(height, width)[:rows, :columns].contiguous()
