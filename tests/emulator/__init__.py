"""A GPU in NumPy, which runs the PTX that pathnet's kernels compile to.

Each register is a vector over the threads of a block, and blocks run one after another.

    ptx.py           text to instructions
    block.py         registers, and which threads run next
    memory.py        bytes, and who may touch them when
    formats.py       bfloat16, float16 and TF32
    arithmetic.py    instructions of one thread
    transfers.py     loads, stores, copies, shuffles and barriers
    tensor_cores.py  mma and wgmma
    races.py         a scan of the machine code, for what ptxas adds
    unwritten.py     a scan of it for registers that are read before they are written
    traffic.py       counts of bank conflicts and wasted sectors
    main_job.py      `make emulate`

tests/simulated_gpu sends its launches here.
The emulator knows nothing of time, of ptxas, or of races between the lanes of one warp.
Approximate instructions give exact results.
"""

from tests.emulator import arithmetic, tensor_cores, transfers  # noqa: F401, as they register
