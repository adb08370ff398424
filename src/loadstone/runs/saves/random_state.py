"""The random states of a process, as one object with a state dict."""

import random
import sys
from functools import partial
from typing import Any

import numpy as np

_ACCELERATORS = ("cuda", "xpu")


class RandomState:
    """torch takes part only if the program has imported it, and a GPU only once it is in use."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state: dict[str, Any] = {
            "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
            "numpy": np.random.get_state(legacy=False),
        }
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy()
            for name in _ACCELERATORS:
                if (backend := getattr(torch, name, None)) and backend.is_initialized():
                    state[name] = backend.get_rng_state(backend.current_device()).numpy()
                    state[f"{name}_all"] = [device.numpy() for device in backend.get_rng_state_all()]
            if torch.backends.mps.is_available():
                state["mps"] = torch.mps.get_rng_state().numpy()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        python = state["python"]
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
        np.random.set_state(state["numpy"])
        torch = sys.modules.get("torch")
        if torch is None or "torch" not in state:
            return
        on_cpu = partial(torch.tensor, device="cpu")  # whatever the default device is
        torch.set_rng_state(on_cpu(state["torch"]))
        for name in _ACCELERATORS:
            if name in state and (backend := getattr(torch, name, None)) and backend.is_available():
                backend.set_rng_state_all(map(on_cpu, state[f"{name}_all"][: backend.device_count()]))
                # The rank may have moved to another device since the save.
                backend.set_rng_state(on_cpu(state[name]), backend.current_device())
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(on_cpu(state["mps"]))
