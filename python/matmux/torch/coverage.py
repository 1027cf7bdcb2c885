"""Tells the user how much of a model `convert` has moved, and what it has left."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from matmux.torch.quantized_weight import QuantizedWeight

# Weights that are no linear layer's are named once those of a kind reach this share of the bytes.
_LARGE_SHARE = 0.02
_MOST_NAMES = 8


@dataclass
class Coverage:
    """Counts the bytes of a model's weight matrices as they were before it was converted.

    Embedding tables are looked up and not multiplied, so they do not count.
    """

    moved_layers: int = 0
    moved_bytes: int = 0
    all_bytes: int = 0
    # For each reason, the bytes left under each name. Names have a * for the number of a block or an expert.
    left: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @staticmethod
    def of(model: nn.Module, moved: set[nn.Module], reasons: Mapping[nn.Module, str | None]) -> Coverage:
        """A reason of None means that the layer is left on purpose, and needs no warning."""
        coverage, seen = Coverage(moved_layers=len(moved)), set()
        unexplained: dict[str, Counter[str]] = defaultdict(Counter)
        # A tied weight counts once, and as moved if any of its layers is.
        for name, module in sorted(model.named_modules(), key=lambda item: item[1] not in moved):
            if isinstance(module, nn.Embedding):
                continue
            codes = [buffer for key, buffer in module.named_buffers(recurse=False) if key == "qweight"]
            matrices = [
                p for p in (*module.parameters(recurse=False), *codes) if p.dim() > 1 and p not in seen
            ]
            seen.update(matrices)
            size, pattern = sum(map(_stored_bytes, matrices)), re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
            coverage.all_bytes += size
            if module in moved:
                coverage.moved_bytes += size
            elif module not in reasons:
                reason = (
                    f"are of the class {type(module).__name__}, which is no linear layer that matmux knows"
                )
                unexplained[reason][pattern] += size
            elif reason := reasons[module] or "":
                coverage.left[reason][pattern] += size
        for reason, sizes in unexplained.items():
            if sizes.total() > _LARGE_SHARE * coverage.all_bytes:
                coverage.left[reason] = sizes
        return coverage

    def summary(self) -> str:
        layers = f"{self.moved_layers} layer{'' if self.moved_layers == 1 else 's'}"
        return f"matmux: moved {self._share(self.moved_bytes)} of the weight bytes, in {layers}"

    def warning(self) -> str:
        """Empty if nothing of note was left."""
        lines = []
        for reason, sizes in sorted(self.left.items(), key=lambda item: -item[1].total()):
            names = [name for name, _ in sizes.most_common(_MOST_NAMES)]
            more = f" and {len(sizes) - len(names)} more" if len(sizes) > len(names) else ""
            lines.append(
                f"convert: these layers {reason}, and are left as they are: {names}{more} "
                f"({self._share(sizes.total())} of the weight bytes)"
            )
        return "\n".join(lines)

    def _share(self, size: int) -> str:
        return f"{size / max(self.all_bytes, 1):.1%}"


def _stored_bytes(weight: Tensor) -> int:
    parts = weight.tensors.values() if isinstance(weight, QuantizedWeight) else [weight]
    return sum(part.numel() * part.itemsize for part in parts)
