"""The private names of torch's autograd engine."""

import torch

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # `retain_graph`
no_function_modes = torch._C.DisableTorchFunction
IN_PLACE = ()
