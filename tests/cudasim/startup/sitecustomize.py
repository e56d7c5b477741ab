"""Python imports this at its start."""

import os
import traceback

try:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        from tests.cudasim.install import install

        install()
except Exception:  # Python would carry on, and the tests would be skipped for want of a GPU
    traceback.print_exc()
    os._exit(1)
