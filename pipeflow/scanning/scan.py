"""Running a pipeline once over its whole data set."""

import contextlib
import functools
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from pipeflow import distributed
from pipeflow.building.runner import Runner
from pipeflow.core.notices import log, progress
from pipeflow.core.ragged import Ragged
from pipeflow.errors import DatasetError, ErrorBudgetExceeded, GraphError
from pipeflow.external.forms import AsText, form_of
from pipeflow.external.function import PythonFunction
from pipeflow.graph.flow import Interleave, Keep, Pack
from pipeflow.graph.node import DataNode, Graph, Node
from pipeflow.inspection.replay import mixes
from pipeflow.pipeline import Pipeline, runner_of
from pipeflow.runtime.source import ReaderOptions, Source
from pipeflow.runtime.streamed import Streamed, Unattached
from pipeflow.scanning.evidence import Evidence
from pipeflow.scanning.parts import Folder, Part
from pipeflow_operators.storage.disk import cache_folder

_LEAST_PART, _MOST_PARTS = 64, 256
_NO_INDEX_ORDER: dict[type, str] = {
    Keep: "drops samples. Return the condition instead, and give np.flatnonzero of it to samplers.Indices",
    Interleave: "mixes data sets. Scan each of them in a pipeline of its own",
    Pack: "joins samples into rows. Scan their lengths, without it",
}


def scan(pipe: Pipeline, *, version: str | None = None, cache: bool = True) -> Any:
    """Run a pipeline once over its whole data set, whatever its readers' order and shard, and give the outputs.

    They are nested as the pipeline's function returned them, and entry i of each belongs to sample i. An output is an
    `[N, ...]` array, or a list if its samples differ in shape or it ends in `fn.ragged` or `fn.as_text`.

    The result is kept on disk, and processes that share the cache directory share the work. It is used again only if
    the files, the graph, the user's functions and the installed libraries are known to be unchanged.
    Files are compared by their sizes, times and ETags in every call, and one that changes during the scan is an error.
    What `fn.io.file.read` reads, and what an HDF5 file keeps in other files, cannot be checked. A new scan deletes
    those that have not been used for 30 days.

    Random operators draw as in the first epoch of an unshuffled loader: with the pipeline's seed if it was given one
    and there is a single rank, and otherwise with 0.

    A bad sample raises, unless `on_error` is "skip" or "replace". Under both it keeps its place, as NaN, 0, False or
    an empty sample, and every call warns of it and lists it in `pipe.failures`.

    Args:
        pipe: Its data must come from readers. Its loaders are left where they are.
        version: Vouches for what cannot be checked, such as a file that a Python function opens, so that the result is
            kept all the same. Change it when that changes. Everything else is still checked.
        cache: False neither reads nor keeps a result.
    """
    if not isinstance(pipe, Pipeline):
        hint = ". Call the @pipeline_def function to make one" if callable(pipe) else ""
        raise TypeError(f"scan takes a Pipeline, not {type(pipe).__name__}{hint}")
    if not isinstance(version, str | None):
        raise TypeError(f"version must be a string, not {type(version).__name__}")
    runner = runner_of(pipe)
    graph = _checked_graph(runner)
    readers = [node.operator for node in graph.nodes if isinstance(node.operator, Source)]
    has_ranks = any(reader.reader_options.num_shards > 1 for reader in readers) or _is_launched()
    # Scripts often seed each rank differently, and all must get one result.
    with contextlib.closing(_in_index_order(pipe, graph, pipe.seed if pipe.seeded and not has_ranks else 0)) as plain:
        run = _Run(plain, runner, has_ranks)
        parts = run.kept(version) if cache else run.afresh()
    if not sum(len(part.indices) for part in parts):
        raise ErrorBudgetExceeded(f"every sample failed. The first was {parts[0].failures[0]}")
    outputs = [_column(output, n, parts, run.length) for n, output in enumerate(graph.outputs)]
    return runner.definition.structure(outputs)


def _checked_graph(runner: Runner) -> Graph:
    runner.check_open()
    with runner.turn:
        runner.definition.begin_tracing()
    graph = runner.definition.graph
    if graph is None or any(isinstance(node.operator, Streamed | Unattached) for node in graph.nodes):
        raise GraphError("scan needs samples that have indices, unlike an external source's. Use fn.readers.dataset")
    for node in graph.nodes:
        if why := _NO_INDEX_ORDER.get(type(node.operator)):
            raise GraphError(f"scan gives an entry for each sample of one data set, but {node.origin} {why}")
    if not any(isinstance(node.operator, Source) for node in graph.nodes):
        raise GraphError("scan needs a data set, but no output of this pipeline comes from a reader")
    return graph


def _is_launched() -> bool:
    try:
        return distributed.world().world_size > 1
    except ValueError:  # some launcher has set some of its variables
        return True


def _in_index_order(pipe: Pipeline, graph: Graph, seed: int) -> Pipeline:
    """A pipeline of the same nodes, whose readers list their data anew and take all of it in turn."""

    def unordered(original: Node, node: Node) -> Node:
        if not isinstance(node.operator, Source):
            return node
        source = replace(node.operator, reader_options=ReaderOptions(), shard_is_given=True)
        return replace(node, operator=source, seed=None, key=f"scanned:{graph.nodes.index(original)}")

    graph = graph.rewrite(unordered)
    shared = "batch_size", "num_threads", "device_id", "prefetch_queue_depth", "max_sample_bytes", "optimize"
    with Pipeline(seed=seed, on_error="skip", **{name: getattr(pipe, name) for name in shared}) as plain:
        for effect in graph.effects:
            plain.keep(effect)
        plain.set_outputs(graph.outputs)
    return plain


class _Run:
    """Parts and batches have powers of two for sizes. So no batch straddles two parts, whatever a rank's batch size."""

    def __init__(self, plain: Pipeline, user: Runner, has_ranks: bool) -> None:
        self._plain, self._user, self._has_ranks = plain, user, has_ranks
        self._program = plain.program
        self.length = self._program.sampler(1, plain.seed, "partial").length
        self._part_size = max(_LEAST_PART, 1 << (self.length // _MOST_PARTS).bit_length())
        self._batch_size = min(1 << plain.batch_size.bit_length() - 1, self._part_size)
        self._sampler = self._program.sampler(self._batch_size, plain.seed, "partial")
        self._numbers = list(range(-(-self.length // self._part_size)))

    def afresh(self) -> list[Part]:
        return self._collect((number, self._make(number)) for number in self._numbers)

    def kept(self, version: str | None) -> list[Part]:
        evidence = self._evidence(version)
        if evidence.doubts and version is None:
            _say_once(
                f"this scan is not kept or shared between ranks, as it could go stale: {evidence.doubts[0]}. To keep "
                "it, give scan a version=, and change that whenever the result may"
            )
            return self.afresh()
        path = cache_folder("scans") / evidence.key
        folder = Folder(path, with_failures=self._user.log.on_error != "raise")

        def parts() -> Iterator[tuple[int, Part]]:
            missing = []
            for number in self._numbers:
                if part := folder.load(number):
                    yield number, part
                else:
                    missing.append(number)
            if missing:
                folder.remove_unused_siblings()
                # Any write from now on shows in its file's times, and any earlier one in what is read.
                time.sleep(max([0.0, *(found.settled - time.time() for _, found in evidence.files)]))
                yield from folder.gather(missing, self._make)
                if evidence.files_have_changed():
                    shutil.rmtree(path, ignore_errors=True)
                    raise DatasetError("files changed while they were being scanned. Scan them once they are complete")

        return self._collect(parts())

    def _evidence(self, version: str | None) -> Evidence:
        plain, definition = self._plain, runner_of(self._plain).definition
        assert definition.graph is not None
        operators = [node.operator for node in definition.graph.nodes]
        sees_batches = mixes(self._program) or any(isinstance(o, PythonFunction) and o.call.batched for o in operators)
        settings = version, plain.seed, plain.optimize, plain.max_sample_bytes, sees_batches and self._batch_size
        readers = [node for node in definition.graph.nodes if isinstance(node.operator, Source)]
        return Evidence(definition.graph, {n: definition.opened.open(n, n.operator) for n in readers}, settings)  # type: ignore[arg-type]

    def _collect(self, parts: Iterator[tuple[int, Part]]) -> list[Part]:
        found = {}
        with progress("scanning the data set", self.length, "samples") as bar:
            for number, part in parts:
                found[number] = part
                self._report(part)
                bar.update(len(part.indices) + len(part.failures))
        return [found[number] for number in self._numbers]

    def _report(self, part: Part) -> None:
        """Apply the user's `on_error`, be the part new or from the cache."""
        if self._has_ranks and not part.is_lasting:
            error = next(error for error in part.failures if not replace(part, failures=[error]).is_lasting)
            error.add_note("Other ranks might not fail here, so it cannot be skipped. A new scan carries on from here.")
            raise error
        self._user.log.settle(SimpleNamespace(failures=list(part.failures)), self._sampler.step(0))  # type: ignore[arg-type]

    def _make(self, number: int) -> Part:
        executor = runner_of(self._plain).running_executor()
        first, batches, failures = number * self._part_size, [], []
        for position in range(first, min(first + self._part_size, self.length), self._batch_size):
            delivery = executor.peek(self._sampler.step(0, position))
            if delivery.failures and self._user.log.on_error == "raise":
                raise delivery.failures[0]
            failures += delivery.failures
            if valid := delivery.info.valid:  # else the batch holds only a stand-in
                outputs = [_on_host(*pair, valid) for pair in zip(delivery.outputs, delivery.exports, strict=True)]
                batches.append((delivery.info.indices[:valid], outputs))
            executor.advance()
        data, shapes = [], []
        for n, output in enumerate(self._program.graph.outputs):
            data.append(np.concatenate([np.empty(0, np.uint8), *(outputs[n].data for _, outputs in batches)]))
            none = np.empty((0, output.spec.ndim), np.int64)
            shapes.append(np.concatenate([none, *(outputs[n].shapes for _, outputs in batches)]))
        return Part(np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in batches)]), data, shapes, failures)


def _on_host(batch: Ragged, export: Any, count: int) -> Ragged:
    """The bytes and the shapes of a packed batch's first samples. It is a copy, as buffers are whole pages."""
    data = export.download(batch.data) if export else batch.data
    return Ragged.packed(np.array(data[: batch.sizes[:count].sum()]).view(np.uint8), batch.shapes[:count])


def _column(output: DataNode, n: int, parts: Sequence[Part], length: int) -> Any:
    """One output of all parts, with a blank for each bad sample."""
    dtype, form, indices = output.spec.dtype, form_of(output), np.concatenate([part.indices for part in parts])
    data, shapes = np.concatenate([part.data[n] for part in parts]), np.concatenate([part.shapes[n] for part in parts])
    good, blank = Ragged.packed(data.view(dtype), shapes), 0 if dtype.kind in "biu" else np.nan
    if good.is_uniform and not form:
        array = np.full((length, *shapes[0]), blank, dtype)
        array[indices] = good.as_dense()
        return array
    samples: list[Any] = [np.full((0,) * output.spec.ndim, blank, dtype)] * length
    for row, index in enumerate(indices.tolist()):
        samples[index] = good[row]
    return [s.tobytes().decode(form.encoding, form.errors) for s in samples] if isinstance(form, AsText) else samples


@functools.cache
def _say_once(message: str) -> None:
    log.warning("%s", message)
