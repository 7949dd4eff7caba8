"""The time of a kernel, from its work and the GPU's figures.

A kernel waits for its launch. It then takes about the longer of two times: its arithmetic, at the share of the peak
that the GPU reaches in that format, and its traffic, from memory for weights and from the L2 cache for what fits.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from qdqtool.cost.gpus import Gpu
from qdqtool.cost.kernel import CORES, Kernel
from qdqtool.cost.model import Latency

_BANDWIDTH_REACHED = 0.85
_CACHE_USED = 0.7
"""Data of up to this share of the L2 stay in it, and of twice as much do not. With the bandwidth reached, it is read
off the times of one pointwise kernel at several sizes (carvychen/loadtest-yolov8s)."""


@dataclass(frozen=True)
class Constants:
    """What `benchmarks/estimate.py` fits to published timings. Cycles are those of the GPU's clock."""

    launch_cycles: float = 3240
    """For any kernel to start and to drain, in a CUDA graph."""
    library_cycles: float = 4330
    """On top, for a product or a reformat: a library's kernel has more to set up than one generated for the model."""
    depth_nanoseconds: float = 0.94
    """For each byte along a product's inner axis: a block of threads waits for its operands step by step."""
    layer_rate: float = 0.88
    """How much of a large product's rate a network's layers reach."""
    value_cycles: float = 0.13
    """Of one multiprocessor, to scale, activate and convert a value. It is the same in every format."""
    transpose_cycles: float = 1.77
    """Of one multiprocessor, to move a value into a layout that breaks up its vectors."""
    cache_bytes: float = 22
    """What one multiprocessor gets from the L2 in a cycle."""
    serial_share: float = 0.24
    """How much of the shorter of arithmetic and memory traffic is not hidden behind the longer."""
    capped_clock: float = 0.52
    """The share of its boost clock that a GPU holds where power caps it."""


@dataclass(frozen=True)
class Roofline:
    gpu: Gpu
    constants: Constants = Constants()

    def time(self, kernels: Iterable[Kernel]) -> Latency:
        return Latency(tuple(replace(kernel, seconds=self.seconds(kernel)) for kernel in kernels))

    def seconds(self, kernel: Kernel) -> float:
        """Of all its runs."""
        gpu, constants = self.gpu, self.constants
        throttle = self._throttle
        hertz = gpu.clock * 1e9 * throttle
        waiting = self.launch_seconds(kernel) + constants.depth_nanoseconds * kernel.depth / 1e9

        cycles = constants.value_cycles * kernel.values + constants.transpose_cycles * kernel.transposed
        arithmetic = cycles / (hertz * gpu.multiprocessors)
        if kernel.multiply_adds:
            rate = gpu.cores if kernel.format == CORES else gpu.reached_rate(kernel.format) or gpu.reached_rate("fp16")
            arithmetic += 2 * kernel.multiply_adds / (rate * 1e12 * throttle * constants.layer_rate)

        traffic = max(
            kernel.bytes / (constants.cache_bytes * hertz * gpu.multiprocessors),
            self._missed_bytes(kernel) / (gpu.bandwidth * 1e9 * _BANDWIDTH_REACHED),
        )
        return kernel.runs * (waiting + max(arithmetic, traffic) + constants.serial_share * min(arithmetic, traffic))

    def launch_seconds(self, kernel: Kernel) -> float:
        """What one run takes however little its work."""
        is_library = kernel.multiply_adds or kernel.is_reformat
        cycles = self.constants.launch_cycles + (self.constants.library_cycles if is_library else 0)
        return cycles / (self.gpu.clock * 1e9 * self._throttle)

    @property
    def _throttle(self) -> float:
        return self.constants.capped_clock if self.gpu.is_power_capped else 1

    def _missed_bytes(self, kernel: Kernel) -> float:
        """Those that the L2 does not hold. A weight is read once a run, and is gone by the next."""
        missed = min(max(kernel.bytes / (self.gpu.cache * 2**20 * _CACHE_USED) - 1, 0), 1)
        return kernel.weight_bytes + missed * (kernel.bytes - kernel.weight_bytes)
