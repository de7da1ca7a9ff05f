"""`node == "word"`, which gives one truth value for each sample."""

from dataclasses import dataclass

import numpy as np

from pipeflow.custom import Context, DataNode, Operator, Ragged, Spec, emit


@dataclass(frozen=True)
class CompareText(Operator):
    text: bytes
    equal: bool

    def infer(self, *inputs: Spec) -> Spec:
        if not inputs[0].is_bytes:
            raise TypeError(
                f"only text, which is uint8 1-d, can be compared with a string, not {inputs[0]}. A label is the "
                "number of its class, and a JSON field is a number unless its type is given as str"
            )
        return Spec(np.dtype(bool), 0)

    def run_cpu(self, ctx: Context, texts: Ragged) -> Ragged:
        data, spans = memoryview(texts.data), zip(texts.offsets.tolist(), texts.sizes.tolist(), strict=True)
        return Ragged.dense(np.array([data[start : start + size] == self.text for start, size in spans]) == self.equal)


def compare_text(node: DataNode, text: str | bytes, *, equal: bool) -> DataNode:
    return emit(CompareText(text.encode() if isinstance(text, str) else text, equal), node.cpu())
