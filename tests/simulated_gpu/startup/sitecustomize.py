"""Python imports this as it starts, so child processes get the simulated GPUs too."""

import os
import traceback

try:
    from tests.simulated_gpu.install import install

    install()
except BaseException:  # Python would print it and go on, with GPUs that compute nothing
    traceback.print_exc()
    os._exit(70)
