"""A metric to rank by, and which way is better."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from loadstone.errors import UsageError

Mode = Literal["min", "max"]

_LOWER = re.compile(r"([a-z]*(loss|error)|err|perplexity|ppl|nll|r?mse|mae|mape|wer|cer|fid)\d*")
_HIGHER = re.compile(r"(accuracy|acc|auc|auroc|precision|recall|m?iou|bleu|rougel?|psnr|ssim)\d*|f1")
_QUALIFIER = re.compile(r"\d+|top\d*|at|macro|micro|weighted|mean|avg|rate|epoch|step|val|eval|test|train")
_TURNED_ROUND = re.compile(r"\b(neg\w*|inv\w*|minus|reciprocal|no[nt]?)\b|^\W|^1 ")
# "drop_in_accuracy" and "std_loss" end in a standard metric, and measure something else.
_DERIVED = re.compile(r"\w (in|of|to|from|per|over|vs|until) |\b(delta|diff|gap|change|drop|gain|std|var)\b")


def direction_of(metric: str) -> Mode | None:
    """Known only where the name ends in a standard metric: "val_loss" is a loss, and "loss_scale" is not."""
    words = re.findall(r"^-|[a-z][a-z0-9]*|\d+", metric.lower())
    if any(pattern.search(" ".join(words)) for pattern in (_TURNED_ROUND, _DERIVED)):
        return None
    words = [word for word in words if not _QUALIFIER.fullmatch(word)]
    patterns: dict[Mode, re.Pattern[str]] = {"min": _LOWER, "max": _HIGHER}
    found = [next((mode for mode, p in patterns.items() if p.fullmatch(w)), None) for w in words]
    return found[-1] if len(set(found) - {None}) == 1 else None


@dataclass(frozen=True)
class Goal:
    split: str
    metric: str
    mode: Mode | None
    """None where nobody has said, and the name does not tell."""

    @classmethod
    def parse(cls, text: object, mode: Mode | None) -> "Goal":
        if not isinstance(text, str) or not text.strip("/"):
            raise UsageError(f'A metric is named like "validation/accuracy", not {text!r}.')
        if mode not in (None, "min", "max"):
            raise UsageError(f'mode must be "min" or "max", not {mode!r}.')
        split, _, metric = text.partition("/") if "/" in text else ("validation", "", text)
        return cls(split, metric, mode or direction_of(metric))

    def __str__(self) -> str:
        return f"{self.split}/{self.metric}"

    def require_mode(self, advice: str = 'Pass mode="min" or mode="max".') -> None:
        if self.mode is None:
            raise UsageError(f"{self}: its name does not tell whether lower or higher is better. {advice}")

    def sort_key(self, value: float | None) -> tuple[int, float]:
        """Best first, then NaN, then none. Without a mode, all values are equal."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return (2 if value is None else 1, 0)
        return (0, value if self.mode == "min" else -value if self.mode else 0)
