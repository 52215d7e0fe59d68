"""What `stages` asks of a device through the Python API.

probes.py paths DEVICE
probes.py logits DEVICE OUT MODEL...
"""

import json
import sys

import numpy as np

from generated import CONTINUATION, PROMPT, WANTED
from opdock import open_device
from opdock.backend import Array
from opdock_simt.device import SimtDevice


def logits(device: str, path: str) -> Array:
    """The prompt is one step, and so takes the path of a timed prefill."""
    # The other probe must run even where the model runtime's dependencies are missing.
    from opdock_llm.engine.inputs import Feed
    from opdock_llm.model import open_runner

    with open_runner(path, device) as (runner, _):
        runner.load()
        sequence = runner.cache.begin()
        feeds = Feed(sequence, PROMPT, WANTED), *(Feed(sequence, [x]) for x in CONTINUATION)
        return np.concatenate([runner.step([feed]).copy() for feed in feeds])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["paths", name]:
            with open_device(name) as device:
                shared = isinstance(device, SimtDevice) and device.runtime.self_check()
            print(json.dumps(shared or {}))
        case ["logits", name, out, *paths]:
            np.save(out, [logits(name, path) for path in paths])
        case _:
            sys.exit(__doc__)
