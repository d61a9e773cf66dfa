"""Times a process's first GEMV call: with an empty kernel cache, and then with a filled one."""

import os
import subprocess
import sys
import tempfile

FIRST_CALL = """
import time, torch, nvfp4_cutlass as nv
data = torch.zeros(4096, 2048, dtype=torch.uint8, device="cuda")
matrix = nv.NVFP4Tensor(data, data[:, :256].contiguous())
vector = nv.NVFP4Tensor(matrix.data[0], matrix.scales[0])
torch.cuda.synchronize()
start = time.perf_counter()
nv.gemv(matrix, vector)
torch.cuda.synchronize()
print(f"{time.perf_counter() - start:.3f} s")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            environment = os.environ | {"NVFP4_CUTLASS_CACHE": cache}
            took = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)
            print(f"first call, {state} cache: {took.decode().strip()}")


if __name__ == "__main__":
    main()
