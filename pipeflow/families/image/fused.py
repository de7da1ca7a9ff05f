"""One pass over each image that does the work of a chain of image operators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeflow.core.dtypes import fits_float32
from pipeflow.core.ragged import Ragged, address
from pipeflow.families.image import copying, cpu, gpu, warp, warp_cpu
from pipeflow.families.image.base import Arrangement, Decoder, Geometry, Pointwise, Warp, Window
from pipeflow.families.image.mapping import Mapping
from pipeflow.families.image.plan import Plan, plan_stage, source_dtype
from pipeflow.families.image.tables import View, dense_view
from pipeflow.graph.node import DataNode, Node
from pipeflow.graph.operator import Operator
from pipeflow.native.tasks import Task
from pipeflow.runtime import copy_kernels
from pipeflow.runtime.context import Context

if TYPE_CHECKING:
    from pipeflow.cuda.device import Gpu


@dataclass(frozen=True)
class Fused(Operator):
    """Perhaps a decoder, then at most one resampling or warp with windows around it, then pointwise steps."""

    members: tuple[Node, ...]

    def absorbs(self, following: "Fused") -> bool:
        """Whether one pass gives what two would."""
        (member,) = following.members
        operator, dtype = member.operator, self.members[-1].specs[0].dtype
        padded = any(_pads(node.operator) for node in self.members)
        if member.device != self.members[-1].device or isinstance(operator, Decoder) or len(member.inputs) > 1:
            return False
        if isinstance(operator, Pointwise):  # the kernels round to integers between steps, but not to float16
            return not padded and not (self.computes and (dtype == np.float16 or not fits_float32(dtype)))
        if isinstance(operator, Geometry) and operator.resamples:
            return not padded and not self.computes
        return not (padded and isinstance(operator, Geometry) and _pads(operator))

    @cached_property
    def computes(self) -> bool:
        """If not, the stage only moves values, and does so exactly whatever their type."""
        operators = [node.operator for node in self.members]
        return any(isinstance(op, Pointwise) or (isinstance(op, Geometry) and op.resamples) for op in operators)

    @cached_property
    def decoder(self) -> Decoder | None:
        first = self.members[0].operator
        return first if isinstance(first, Decoder) else None

    @cached_property
    def warp(self) -> Warp | None:
        return next((node.operator for node in self.members if isinstance(node.operator, Warp)), None)

    @cached_property
    def affine(self) -> bool:
        return all(node.operator.affine for node in self.members if isinstance(node.operator, Pointwise))

    @cached_property
    def ragged_arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        """Those with a value for each frame of a clip."""
        return tuple(
            f"{n}.{name}"
            for n, member in enumerate(self.members)
            for name, value in member.arguments.items()
            if isinstance(value, DataNode) and value.spec.layout[:1] == "F" and "F" in member.inputs[0].spec.layout
        )

    def prepare(self, node: Node, device: "Gpu | None") -> None:
        Mapping.prepare()
        source, target = source_dtype(self.members), node.specs[0].dtype
        copies = not self.computes or any(_pads(member.operator) for member in self.members)
        renders = self.computes and not self.warp
        if device and node.device == "gpu":
            warping = [warp.gpu_warper(self.warp.map, source, target)] if self.warp else []
            gpu.lay_out.load()
            rendering = gpu.kernels(source, target, affine=self.affine) if renders else []
            for kernel in warping + rendering + [copy_kernels.on_gpu(target.itemsize)] * copies:
                device.load(kernel)
        else:
            tasks = warp_cpu.kernels(self.warp.map, source, target) if self.warp else []
            tasks += cpu.kernels(source, target) if renders else []
            for task in tasks + [copy_kernels.on_cpu(target.itemsize)] * copies:
                task.load()
        for member in self.members:
            member.operator.prepare(member, device)

    def describe(self, node: Node, device: "Gpu | None") -> str:
        remarks = [member.operator.describe(member, device) for member in self.members]
        if self.decoder and any(isinstance(member.operator, Geometry) for member in self.members):
            remarks.append("the decoder is asked for only the region that the stage reads")
        return "\n".join(filter(None, remarks))

    def run_cpu(self, ctx: Context, *inputs: Ragged, **arguments: Any) -> Any:
        plan = plan_stage(ctx, self.members, inputs, arguments)
        return self.run_plans(ctx, inputs, [plan], plan.region)[0]

    run_gpu = run_cpu

    def run_plans(
        self, ctx: Context, inputs: Sequence[Ragged], plans: Sequence[Plan], region: Window
    ) -> tuple[Ragged, ...]:
        """An output for each plan. `region` covers all of theirs, and is what a decoder is asked for."""
        first, arguments = self.members[0], plans[0].decoder_arguments
        spec = first.specs[0] if self.decoder else first.inputs[0].spec
        if ctx.node.device == "gpu":
            source, start = (
                self.decoder.decode_gpu(ctx.at(first), region, *inputs, **arguments)
                if self.decoder
                else (inputs[0], region.start)
            )
            views = (plan.view_of(source, spec, start + (plan.region.start - region.start)) for plan in plans)
            return tuple(_launch(ctx, plan, view, source) for plan, view in zip(plans, views, strict=True))
        if self.decoder:
            pixels = self.decoder.decode_cpu(ctx.at(first), region, *inputs, **arguments)
            if pixels.finished is not None and len(plans) == 1 and plans[0].is_copy_of(pixels.finished):
                output = Ragged.packed(pixels.finished, plans[0].shapes)
                ctx.require_room(output.sizes * output.data.itemsize)
                return (output,)
            whole = dense_view(region.size, plans[0].source_channels, pixels.pitches)
            views = (whole.cropped(plan.region.start - region.start, plan.region.size) for plan in plans)
            memory, tasks, scratch = (
                cpu.Memory(pixels.addresses, pixels.in_scratch, spec.dtype),
                [*pixels.tasks],
                pixels.scratch,
            )
        else:
            views = (plan.view_of(inputs[0], spec, plan.region.start) for plan in plans)
            memory, tasks, scratch = cpu.Memory(address(inputs[0].data), False, spec.dtype), [], 0
        outputs, needed = tuple(ctx.allocate(plan.shapes, plan.dtype) for plan in plans), scratch
        for plan, view, output in zip(plans, views, outputs, strict=True):
            its_tasks, its_scratch = _tasks(plan, view, memory, output, scratch)
            tasks, needed = tasks + its_tasks, max(needed, its_scratch)
        ctx.at(first).run(*tasks, scratch=needed)
        return outputs


def _tasks(plan: Plan, view: View, source: cpu.Memory, output: Ragged, scratch: int) -> tuple[list[Task], int]:
    """What fills an output on the CPU, and the scratch memory that it needs, whose first `scratch` bytes it leaves."""
    target, tasks = cpu.Memory(address(output.data), False, plan.dtype), []
    if plan.fill is not None:
        tasks.append(copying.task(plan.fill_table(output), cpu.Memory(address(plan.fill), False, plan.dtype), target))
    if plan.warp:
        task, scratch = warp_cpu.warping(plan.warp, plan.warp_table(view, output), plan.steps, source, target, scratch)
    elif plan.computes:
        task, scratch = cpu.render(plan.render_table(view, output), plan.steps, source, target, scratch)
    else:
        task = copying.task(plan.copy_table(view, output), source, target)
    return [*tasks, task._replace(phase="process")], scratch


def _launch(ctx: Context, plan: Plan, view: View, source: Ragged) -> Ragged:
    output = ctx.allocate(plan.shapes, plan.dtype)
    if plan.fill is not None:
        copying.launch(ctx, plan.fill_table(output), ctx.gpu.upload(plan.fill.ravel()), output.data)
    if plan.warp:
        warp.launch(ctx.gpu, plan.warp, plan.warp_table(view, output), plan.steps, source.data, output.data)
    elif plan.computes:
        gpu.render(ctx.gpu, plan.render_table(view, output), plan.steps, source.data, output.data, affine=plan.affine)
    else:
        copying.launch(ctx, plan.copy_table(view, output), source.data, output.data)
    return output


def fuse_nodes(*nodes: Node) -> Node:
    """One node for a chain of stages or image operators. Member n's argument `name` becomes `n.name`."""
    members: list[Node] = []
    arguments: dict[str, Any] = {}
    for node in nodes:
        if isinstance(node.operator, Fused):
            numbered = (key.split(".", 1) for key in node.arguments)
            arguments |= {f"{len(members) + int(n)}.{name}": node.arguments[f"{n}.{name}"] for n, name in numbered}
            members += node.operator.members
        else:
            arguments |= {f"{len(members)}.{name}": value for name, value in node.arguments.items()}
            members.append(node)
    return replace(nodes[-1], operator=Fused(tuple(members)), inputs=nodes[0].inputs, arguments=arguments)


def _pads(operator: Operator) -> bool:
    if isinstance(operator, Arrangement):
        return operator.pad_channels
    return isinstance(operator, Geometry) and operator.fill is not None
