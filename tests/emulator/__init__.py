"""A GPU in NumPy, which runs the PTX that pathnet's kernels compile to.

Each register is a vector over the threads of a block, and blocks run one after another.

    ptx.py           text to instructions
    block.py         registers, and which threads run next
    memory.py        bytes, and who may touch them when
    formats.py       bfloat16, float16 and TF32
    arithmetic.py    instructions of one thread
    transfers.py     loads, stores, copies, shuffles and barriers
    tensor_cores.py  mma and wgmma
    card.py          pathnet's own launchers, on all of that
    races.py         a scan of the machine code, for what ptxas adds

The emulator knows nothing of time, of ptxas, or of races between the lanes of one warp.
Approximate instructions give exact results.
"""

from tests.emulator import arithmetic, tensor_cores, transfers  # noqa: F401, as they register
