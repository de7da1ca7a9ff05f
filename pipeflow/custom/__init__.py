"""All that an operator may use. The built-in ones use it as anyone's would; docs/writing-operators.md shows how."""

from typing import TYPE_CHECKING

from pipeflow.core.cache import cache_root
from pipeflow.core.dtypes import fits_float32, saturated
from pipeflow.core.notices import log, progress
from pipeflow.core.ragged import Ragged, address, starts, unrolled
from pipeflow.core.spec import Extents, Spec
from pipeflow.external.decorator import sample_operator
from pipeflow.families.array import ArrayOperator, CopyOperator, ViewOperator
from pipeflow.families.grid import GridKernel, GridOperator, grid_kernel
from pipeflow.families.image.base import (
    Arrangement,
    Decoder,
    Geometry,
    HostPixels,
    ImageOperator,
    Pointwise,
    Resampling,
    Warp,
    Warping,
    Window,
    image_layout,
)
from pipeflow.families.image.filters import Filter
from pipeflow.families.image.steps import Matrix, Table
from pipeflow.families.image.volume import volume_warper
from pipeflow.families.image.warp import Border, pixel_map
from pipeflow.families.pixels import (
    Frames,
    MovingOperator,
    Overwriting,
    PixelOperator,
    frame_row,
    is_per_frame,
    pixel_layout,
)
from pipeflow.graph.arguments import take_options
from pipeflow.graph.branches import Fork
from pipeflow.graph.node import DataNode, DeviceName, Node
from pipeflow.graph.operator import Argument, Operator, between, positive
from pipeflow.graph.registry import operator
from pipeflow.graph.trace import (
    Numbers,
    PerSample,
    add_node,
    as_node,
    calling,
    emit,
    emit_all,
    require_nodes,
    source_names,
)
from pipeflow.native.jit import Row, helper, record
from pipeflow.runtime.context import Cancelled, Context
from pipeflow.runtime.source import Dataset, Source, emit_reader
from pipeflow.runtime.strided import Strided
from pipeflow.sampling.random import derive_key

if TYPE_CHECKING:  # for annotations only, as it needs CuPy
    from pipeflow.cuda.device import Gpu as Gpu

__all__ = [  # noqa: RUF022
    # Declaring an operator
    "operator",
    "sample_operator",
    "Operator",
    "Argument",
    "between",
    "positive",
    "take_options",
    "DeviceName",
    "PerSample",
    "Numbers",
    # Tracing
    "emit",
    "emit_all",
    "add_node",
    "as_node",
    "require_nodes",
    "calling",
    "source_names",
    "DataNode",
    "Node",
    "Spec",
    "Extents",
    "Fork",
    # Running a batch
    "Context",
    "Cancelled",
    "Ragged",
    "address",
    "starts",
    "unrolled",
    "Strided",
    "saturated",
    "fits_float32",
    "derive_key",
    # Readers
    "Source",
    "Dataset",
    "emit_reader",
    "cache_root",
    "log",
    "progress",
    # Image operators, which only plan
    "ImageOperator",
    "image_layout",
    "Geometry",
    "Window",
    "Resampling",
    "Warp",
    "Warping",
    "Pointwise",
    "Arrangement",
    "Decoder",
    "HostPixels",
    "Filter",
    "Border",
    "pixel_map",
    "Matrix",
    "Table",
    "volume_warper",
    # Operators on arrays
    "ArrayOperator",
    "ViewOperator",
    "CopyOperator",
    # Operators with one kernel for both devices
    "GridOperator",
    "GridKernel",
    "grid_kernel",
    "record",
    "Row",
    "helper",
    "PixelOperator",
    "MovingOperator",
    "Overwriting",
    "Frames",
    "frame_row",
    "pixel_layout",
    "is_per_frame",
]
