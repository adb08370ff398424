"""Move batches to a device, so that the copy overlaps the step before."""

from collections.abc import Callable
from typing import Any

from loadstone.errors import UsageError
from loadstone.loading.batches import map_values
from loadstone.tensors.frameworks import import_torch, is_torch_tensor


class Mover:
    """`send` may run on any thread, and `receive` runs on that of the training loop."""

    def __init__(self, device: Any) -> None:
        torch = import_torch()
        try:
            # With its index, since a thread's own current GPU is the first.
            self.device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f'device={device!r} cannot be used ({cause:.200}). Name one such as "cuda" or "cpu".'
            ) from error
        self._cuda = torch.cuda if self.device.type == "cuda" else None
        self._copies: Any = self._cuda and self._cuda.Stream(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mover, (self.device,)

    def send(self, batch: Any, then: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Start the copy and `then`. Gives the batch, and the event that marks their end."""
        if not self._cuda:
            return then(map_values(batch, self._copy)), None
        with self._cuda.device(self.device), self._cuda.stream(self._copies):
            return then(map_values(batch, self._copy)), self._copies.record_event()

    def _copy(self, value: Any) -> Any:
        if not is_torch_tensor(value):
            return value
        is_pinnable = bool(self._cuda) and value.is_cpu and not value.is_sparse
        return (value.pin_memory() if is_pinnable else value).to(self.device, non_blocking=is_pinnable)

    def receive(self, batch: Any, event: Any) -> Any:
        if not self._cuda:
            return batch
        step = self._cuda.current_stream(self.device)
        step.wait_event(event)

        def keep(value: Any) -> Any:
            # Or the next copy could reuse its memory while the step still reads it.
            if is_torch_tensor(value) and value.is_cuda and not value.is_sparse:
                value.record_stream(step)
            return value

        map_values(batch, keep)
        return batch
