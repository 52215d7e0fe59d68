"""What `stages` asks of a device through the Python API.

probes.py paths DEVICE
probes.py logits DEVICE MODEL OUT
"""

import json
import sys

import numpy as np

from generated import TOKENS
from opdock import open_device
from opdock_llm import Model
from opdock_simt.device import SimtDevice

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["paths", name]:
            with open_device(name) as device:
                shared = isinstance(device, SimtDevice) and device.runtime.self_check()
            print(json.dumps(shared or {}))
        case ["logits", name, path, out]:
            with Model.load(path, name) as model:
                np.save(out, model.logits(TOKENS))
        case _:
            sys.exit(__doc__)
