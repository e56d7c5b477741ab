import os
import sys

from tests import cudasim

if cudasim.is_supported():
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | cudasim.environment())
sys.stderr.write(f"Skipped: the CUDA simulator needs torch {cudasim.TORCH_VERSION}.\n")
