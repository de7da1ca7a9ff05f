"""Token ids from a Hugging Face tokenizer. Neither library is imported: the user brings the object."""

import copy
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from pipeflow import types
from pipeflow.custom import Context, DataNode, DeviceName, Node, Operator, Ragged, Spec, emit_all, operator, unrolled
from pipeflow.types import DataType, as_dtype

_NO_LIMIT = 10**9  # transformers says that a model has no limit with a far larger number


class _Core:
    """A `tokenizers.Tokenizer`, and what it is set to do. It is a copy, which gives ids without padding."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = _copied(tokenizer)
        self.tokenizer.encode_special_tokens = tokenizer.encode_special_tokens  # which copying forgets
        self.tokenizer.no_padding()
        padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
        self.limit: int | None = truncation.get("max_length")
        self.truncates = bool(truncation)
        self.width: int | None = padding.get("length")
        if self.width and (multiple := padding.get("pad_to_multiple_of")):
            self.width += -self.width % multiple
        self.pad_id: int | None = padding.get("pad_id")
        self.pads_left = padding.get("direction") == "left"
        self.count = max(tokenizer.get_vocab().values(), default=0) + 1
        self.added: int = tokenizer.num_special_tokens_to_add(False)

    def truncate(self, length: int | None) -> None:
        if length is None:
            self.tokenizer.no_truncation()
        else:
            self.tokenizer.enable_truncation(
                length, direction=(self.tokenizer.truncation or {}).get("direction", "right")
            )

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=special)]


class _Transformers:
    """The same for a tokenizer of transformers. Many do more than their core does, so it is called as a whole."""

    truncates, width = False, None

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = _copied(tokenizer)
        self.limit: int | None = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None
        self.pad_id: int | None = tokenizer.pad_token_id
        self.pads_left = tokenizer.padding_side == "left"
        self.count = max(tokenizer.get_vocab().values(), default=0) + 1
        self.added: int = tokenizer.num_special_tokens_to_add()

    def truncate(self, length: int | None) -> None:
        self._options = {"truncation": length is not None, "max_length": length, "verbose": False}
        self._options |= {"return_attention_mask": False, "return_token_type_ids": False}
        self.encode([""], True)  # the first call changes its settings; a scan must find it the same before and after

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=special, **self._options)["input_ids"]
        return ids


def _copied(tokenizer: Any) -> Any:
    try:
        return copy.deepcopy(tokenizer)
    except Exception as error:
        raise ValueError(f"the tokenizer cannot be copied: {error}. Call it in fn.python_function instead") from error


@dataclass(frozen=True, eq=False)
class Tokenize(Operator):
    """Gives the ids and the attention mask."""

    encoder: _Core | _Transformers = field(repr=False)
    special: bool
    limit: int | None  # a sample with more tokens fails
    width: int | None
    pad_id: int
    dtype: np.dtype[Any]
    lock: Any = field(default_factory=threading.Lock, repr=False)  # some change their settings in every call

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not inputs[0].is_bytes:
            raise ValueError(f"the input must be UTF-8 text, which is uint8 1-d, not {inputs[0]}")
        return Spec(self.dtype, 1), Spec(self.dtype, 1)

    def known_shape(self, node: Node, index: int) -> tuple[int | None, ...]:
        return (self.width,)

    def run_cpu(self, ctx: Context, text: Ragged) -> tuple[Ragged, Ragged]:
        rows = self._encode(ctx, _strings(ctx, text))
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        if self.limit is not None:
            advice = f"more than max_length={self.limit}. Give truncation=True to cut it short"
            ctx.require(counts <= self.limit, lambda i: f"the text has {counts[i]:,} tokens, {advice}")
        ids = np.array([token for row in rows for token in row], self.dtype)
        if self.width is None:
            return Ragged.packed(ids, counts[:, None]), Ragged.packed(np.ones_like(ids), counts[:, None])
        samples, places = unrolled(counts)
        places += (self.width - counts)[samples] * self.encoder.pads_left
        padded = np.full((ctx.size, self.width), self.pad_id, self.dtype)
        mask = np.zeros_like(padded)
        padded[samples, places], mask[samples, places] = ids, 1
        return Ragged.dense(padded), Ragged.dense(mask)

    def _encode(self, ctx: Context, texts: list[str]) -> list[list[int]]:
        with self.lock:
            try:
                return self.encoder.encode(texts, self.special)
            except Exception:  # such as for a word that a vocabulary without an unknown token lacks
                for row, text in enumerate(texts):
                    try:
                        self.encoder.encode([text], self.special)
                    except Exception as error:
                        ctx.fail(row, error)
                ctx.stop_at_failures()
                raise


def _strings(ctx: Context, text: Ragged) -> list[str]:
    strings, data = [], memoryview(text.data)
    for row, (start, size) in enumerate(zip(text.offsets.tolist(), text.sizes.tolist(), strict=True)):
        try:
            strings.append(str(data[start : start + size], "utf-8-sig"))
        except UnicodeDecodeError as error:
            ctx.fail(row, error)
    ctx.stop_at_failures()
    return strings


@operator
def tokenize(
    text: DataNode,
    /,
    tokenizer: Any,
    *,
    max_length: int | None = None,
    truncation: bool | None = None,
    padding: bool | Literal["max_length"] | None = None,
    pad_id: int | None = None,
    add_special_tokens: bool = True,
    return_attention_mask: bool = False,
    dtype: DataType = types.INT64,
    device: DeviceName | None = None,
    name: str | None = None,
) -> Any:
    """Turn UTF-8 text into token ids, with one call of a Hugging Face tokenizer for each batch.

    Each sample has as many ids as it needs, unless `padding` is asked for.

    >>> fn.tokenize(types.Constant(b"a photo of a cat"), tokenizer)
    >>> fn.tokenize(types.Constant(b"a cat"), tokenizer, max_length=77, truncation=True, padding=True, pad_id=0)

    Args:
        tokenizer: A tokenizer of transformers, or a `tokenizers.Tokenizer`. It is copied, and yours is left as it is.
            If the latter is set to truncate, or to pad to a fixed length, those settings are the defaults.
        max_length: The most ids that a sample may have, special ones included. By default, truncation and padding use
            the tokenizer's own limit.
        truncation: Cut a longer text short, and keep its special tokens. That is the default if `max_length` is given.
            With False, such a sample fails.
        padding: Fill every sample up to `max_length`, on the tokenizer's side. True and "max_length" are the same, as
            a sample never depends on its batch.
        pad_id: What to fill with. By default, the tokenizer's padding token.
        add_special_tokens: Add those that the model expects, such as for the start and the end.
        return_attention_mask: Give a second output, which is 1 for tokens and 0 for padding.
        dtype: The outputs' type, which must be an integer that holds every id.
    """
    encoder = _encoder(tokenizer)
    if isinstance(padding, str) and padding != "max_length":
        raise ValueError(f'padding must be True, False or "max_length", not {padding!r}. fn.pad pads to the longest')
    if max_length is not None and not (hasattr(max_length, "__index__") and max_length > 0):
        raise ValueError(f"max_length must be a positive integer, not {max_length!r}")
    truncation = (max_length is not None or encoder.truncates) if truncation is None else truncation
    padding = encoder.width is not None if padding is None else padding
    cut = (max_length or encoder.limit) if truncation else None
    width = (max_length or encoder.width or encoder.limit) if padding else None
    if (truncation and cut is None) or (padding and width is None):
        raise ValueError("this tokenizer has no limit of its own, so truncation and padding need max_length")
    if cut is not None and add_special_tokens and cut <= encoder.added:
        raise ValueError(f"max_length={cut} leaves no room beside the {encoder.added} special tokens")
    pad_id = encoder.pad_id if pad_id is None else pad_id
    if padding and not hasattr(pad_id, "__index__"):
        raise ValueError(f"padding needs an integer pad_id, or a tokenizer with a padding token, but it is {pad_id!r}")
    kind, fill = as_dtype(dtype), int(pad_id or 0) if padding else 0
    if kind.kind not in "iu" or not np.iinfo(kind).min <= fill <= max(fill, encoder.count - 1) <= np.iinfo(kind).max:
        raise ValueError(f"dtype must be an integer that holds {fill} and ids up to {encoder.count - 1:,}, not {kind}")
    encoder.truncate(cut)
    primitive = Tokenize(encoder, bool(add_special_tokens), width or max_length, width, fill, kind)
    ids, mask = emit_all(primitive, text, device=device, name=name)
    return (ids, mask) if return_attention_mask else ids


def _encoder(tokenizer: Any) -> _Core | _Transformers:
    if hasattr(tokenizer, "model_max_length") and callable(tokenizer):
        return _Transformers(tokenizer)
    core = getattr(tokenizer, "_tokenizer", tokenizer)  # as in `tokenizers.ByteLevelBPETokenizer` and its like
    if hasattr(core, "encode_batch_fast"):
        return _Core(core)
    advice = ". Pass its .tokenizer" if hasattr(tokenizer, "tokenizer") else ""
    advice = ". Load it with AutoTokenizer.from_pretrained" if isinstance(tokenizer, str) else advice
    raise TypeError(
        f"tokenizer must be one of transformers, or a Tokenizer of tokenizers 0.20 or later, not "
        f"{type(tokenizer).__name__}{advice}"
    )
