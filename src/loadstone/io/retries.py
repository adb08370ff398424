"""The one retry policy: which failures pass, and how long to wait for them."""

import math
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from loadstone.errors import DownloadError

T = TypeVar("T")

FIRST_PAUSE = 0.25
"""Each pause is twice the last."""
LONGEST_PAUSE = 300.0
"""The most that a server may ask us to wait. The Hub counts requests over five minutes."""


class TransferError(DownloadError):
    """Why one request failed. The caller adds the address and the next step."""

    def __init__(self, cause: str, *, passing: bool = False, retry_after: float = 0, status: int = 0) -> None:
        super().__init__(cause)
        self.passing = passing
        """Whether the same request may succeed a moment later."""
        self.retry_after = retry_after
        self.status = status


def refusal(status: int, reason: str, headers: Mapping[str, str]) -> TransferError:
    """An HTTP answer that is not the wanted one. The names in `headers` are in lower case."""
    passing = status in (408, 425, 429) or status >= 500
    wait = _retry_after(status, headers) if passing else 0
    cause = f"the server answered {status} {reason[:200]}".rstrip()
    asked = f", and asked to wait {wait:.0f} s" if wait else ""
    return TransferError(cause + asked, passing=passing, retry_after=wait, status=status)


def _retry_after(status: int, headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date. The Hub gives the seconds in RateLimit instead."""
    from email.utils import parsedate_to_datetime

    asked = headers.get("retry-after", "").strip()
    limit = headers.get("ratelimit", "") if status == 429 else ""
    if seconds := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)", asked) or re.search(r"\bt=([0-9]{1,9})", limit):
        return float(seconds[1])
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(asked).timestamp() - time.time())
    return 0


def retrying(request: Callable[[], T], *, tries: int = 6, deadline: float = math.inf) -> T:
    """Call `request`, and again after a passing failure, unless that would be past `deadline`."""
    import tenacity

    def pause(state: Any) -> float:
        # Spread out, so that the ranks of a job do not all come back at once. The job's seed stays unused.
        usual = FIRST_PAUSE * 2 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.8, 1.2)
        return float(max(usual, state.outcome.exception().retry_after))

    def is_too_late(state: Any) -> bool:
        left = min(LONGEST_PAUSE, deadline - time.monotonic())
        return bool(state.attempt_number >= tries or state.upcoming_sleep > left)

    passes = tenacity.retry_if_exception(lambda error: isinstance(error, TransferError) and error.passing)
    return tenacity.Retrying(retry=passes, wait=pause, stop=is_too_late, reraise=True)(request)
