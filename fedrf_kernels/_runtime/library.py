"""Registration of the private ``torch.ops.fedrf`` operators, which compilers see as single steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Python holds the schemas, so that they exist without a compiler.
LIBRARY = torch.library.Library("fedrf", "FRAGMENT")


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Define an operator for all devices. Under ``vmap`` it runs once per member of the batch."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.fedrf, name).default

    def batched(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        results = [
            operator(*(a.select(d, i) if isinstance(d, int) else a for a, d in zip(args, dims, strict=True)))
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0,) * len(results[0])

    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, batched, lib=LIBRARY)
    return operator
